"""Flags for the fields of a `Settings` class. Values stay text, for the class to convert."""

import argparse
import ast
import dataclasses
import inspect
import re
import typing
from contextlib import suppress
from typing import Any

from minirl.core.settings import Settings
from minirl.errors import SettingsError
from minirl.store.runfiles import restore_kwargs


def add_fields(parser: argparse.ArgumentParser, title: str, kind: type[Settings]) -> None:
    """A subclass's own fields come first. Only flags that are given appear in the result."""
    group, comments = parser.add_argument_group(title), field_comments(kind)
    hints = typing.get_type_hints(kind)
    own = inspect.get_annotations(kind)
    for field in sorted(dataclasses.fields(kind), key=lambda field: field.name not in own):
        flag, hint = field.name.replace("_", "-"), hints[field.name]
        text = f"{comments.get(field.name, '')} [{str(field.default).lower()}]".replace("%", "%%")
        shared: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS}
        if bool in (hint, *typing.get_args(hint)):
            group.add_argument(
                f"--{flag}", nargs="?", const=True, metavar="BOOL", help=text, **shared
            )
            hidden: dict[str, Any] = {"action": "store_false", "help": argparse.SUPPRESS}
            group.add_argument(f"--no-{flag}", **hidden, **shared)
        elif "tuple" in str(hint):
            group.add_argument(
                f"--{flag}", nargs="*", action=_Join, metavar="X", help=text, **shared
            )
        else:
            group.add_argument(f"--{flag}", metavar="X", help=text, **shared)


class _Join(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))


def field_comments(kind: type[Settings]) -> dict[str, str]:
    """The comment at the end of each field's line."""
    comments: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        with suppress(OSError, TypeError):  # no source
            comments |= dict(re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(base), re.M))
    return comments


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> dict[str, Any]:
    """The given values by name. Unknown flags are among them, for `Settings` to object to."""
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    known, rest = parser.parse_known_args(argv)
    if rest and not rest[0].startswith("--"):
        raise SettingsError(f"{rest[0]!r} follows no flag. See {parser.prog} --help")
    unknown = [word[2:].partition("=")[0] for word in rest if word.startswith("--")]
    return vars(known) | {name.replace("-", "_"): None for name in unknown}


def add_env_flags(parser: argparse.ArgumentParser) -> None:
    optional: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("--env", help="an id, module:Class or file.py:factory", **optional)
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="arguments for the env. Atari takes frame_size, crop_rows, frame_stack, max_pool, "
        "sticky_actions, life_loss, fire_on_reset, noop_max, max_frames and full_action_space",
        **optional,
    )
    parser.add_argument("--encoder", help="your own, as module:Class or file.py:Class", **optional)
    parser.add_argument("--model", help="your whole network, named in the same way", **optional)


def add_saved_policy_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="DIR", help="a run folder or a checkpoint file")
    add("--checkpoint", metavar="WHICH", help="last, best, or a kept one's steps [last]")
    add_env_flags(parser)
    add("--network", help="the network class of your own copy of an algorithm, as file.py:Class")


def env_kwargs(saved: Any, pairs: list[str]) -> dict[str, Any]:
    """Those from a settings file, overridden by KEY=VALUE words."""
    kwargs = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise SettingsError(f"--env-kwargs takes KEY=VALUE words, not {pair!r}")
        try:
            is_word = text.lower() in ("true", "false", "none")
            kwargs[key] = ast.literal_eval(text.capitalize() if is_word else text)
        except (ValueError, SyntaxError):
            kwargs[key] = text
    return restore_kwargs(saved, kwargs)
