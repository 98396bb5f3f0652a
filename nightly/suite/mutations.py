"""Mechanical edits of Python source: operators, constants, indices, statements and `detach`."""

import ast
import copy
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

from nightly.suite.planted import Patch

OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
}
PAIRS = [("min", "max"), ("minimum", "maximum"), ("amin", "amax"), ("argmin", "argmax")]
PAIRS += [("mean", "sum"), ("logical_or", "logical_and"), ("no_grad", "enable_grad")]
OPPOSITES = dict(PAIRS) | {second: first for first, second in PAIRS}
# These choose defaults, layers and first weights, where other numbers are no bug.
SET_UP = "__init__", "_setup*", "_build*", "make_*", "init_weights", "*_net", "problems"


@dataclass(frozen=True)
class Mutant(Patch):
    line: int
    start: int  # of `old` in the file, in bytes

    def patched_source(self):
        source = (self.site / self.file).read_bytes()
        after = source[self.start + len(self.old.encode()) :]
        return (source[: self.start] + self.new.encode() + after).decode()


def mutants_of(file):
    """Every mutant of a file's functions. A name does not change when other lines do."""
    return mutants_in((Patch("", file, "", "").site / file).read_bytes(), file)


def mutants_in(source, file):
    starts = [0, *accumulate(map(len, source.splitlines(keepends=True)))]
    seen = Counter()
    for function, node in _nodes(ast.parse(source)):
        start = starts[node.lineno - 1] + node.col_offset
        old = source[start : starts[node.end_lineno - 1] + node.end_col_offset].decode()
        for changed in _variants(node):
            new = ast.unparse(changed)
            name = f"{file}: {function}: {ast.unparse(node)} -> {new}"
            seen[name] += 1
            name += f" ({seen[name]})" if seen[name] > 1 else ""
            new = f"({new})" if isinstance(changed, ast.expr) else new
            yield Mutant(name, file, old, new, node.lineno, start)


def _nodes(scope, prefix=""):
    for member in scope.body:
        if isinstance(member, ast.ClassDef):
            yield from _nodes(member, f"{member.name}.")
        elif isinstance(member, ast.FunctionDef) and not _sets_up(member.name):
            nodes = (node for statement in member.body for node in ast.walk(statement))
            yield from ((prefix + member.name, n) for n in nodes if hasattr(n, "lineno"))


def _sets_up(function):
    return any(fnmatchcase(function, pattern) for pattern in SET_UP)


def _changed(node, **fields):
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin


def _variants(node):
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op):
            yield from (_changed(node, op=other()) for other in OPERATORS.get(type(op), []))
        case ast.Compare(ops=[op]):
            yield from (_changed(node, ops=[other()]) for other in OPERATORS.get(type(op), []))
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield from (
                ast.Constant(other) for other in dict.fromkeys([value + 1, 0]) if other != value
            )
        case ast.Subscript(slice=ast.Name() | ast.Attribute() as index):
            yield _changed(node, slice=ast.BinOp(index, ast.Sub(), ast.Constant(1)))
        case ast.Call(func=ast.Attribute(attr="detach", value=tensor)):
            yield tensor
        case ast.Attribute(attr=name) if name in OPPOSITES:
            yield _changed(node, attr=OPPOSITES[name])
        case ast.Name(id=name) if name in OPPOSITES:
            yield _changed(node, id=OPPOSITES[name])
    match node:
        case ast.Expr(value=ast.Call()) | ast.AugAssign():
            yield ast.Pass()
        case ast.Assign(value=value):
            yield ast.Pass()
            if isinstance(value, ast.Call | ast.BinOp):
                yield _changed(node, value=ast.Call(ast.Attribute(value, "detach"), [], []))
