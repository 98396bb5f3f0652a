"""`minirl check` and `minirl new-adapter`."""

import argparse
from functools import partial
from pathlib import Path

from minirl.rules import RULES
from minirl.rules.catalogue import ADAPTED
from minirl.rules.options import ReportFiles, list_rules, new_parser, run_and_report
from minirl.system.paths import user_path
from minirl.testing.checks import all_checks
from minirl.testing.options import ADAPTER_HELP, CHECK_FLAGS, CheckOptions
from minirl.testing.run import run_all

EXAMPLES = """\
  minirl check my_adapter.py --quick
  minirl check sb3 -k "time_limit and not recurrent" --evidence both"""


def main(argv: list[str]) -> int:
    description = "Hold an RL library against every rule, by its gradients and by training it."
    parser = new_parser("check", description, EXAMPLES)
    parser.add_argument("adapter", nargs="?", metavar="ADAPTER", help=ADAPTER_HELP)
    workers = "processes to run at once (one a core, up to 8)"
    parser.add_argument("-n", "--workers", type=int, metavar="N", help=workers)
    for flag, spec in CHECK_FLAGS.items():
        parser.add_argument(flag, **spec)
    given = vars(parser.parse_args(argv))
    if given.pop("list", False):
        quick = {check.rule for check in all_checks() if check.quick}
        is_all = not given.pop("quick", False)
        rules = [rule for rule in RULES.values() if {*rule.algorithms} & {*ADAPTED}]
        list_rules((r for r in rules if is_all or r.audit or r.name in quick), given)
        return 0
    outputs = ReportFiles(given, inputs=[given.get("adapter")])
    outputs.void()
    return run_and_report(partial(run_all, CheckOptions(**given)), outputs)


def new_adapter(argv: list[str]) -> int:
    """Write a commented adapter to start from."""
    parser = argparse.ArgumentParser(prog="minirl new-adapter", description=new_adapter.__doc__)
    parser.add_argument(
        "file", nargs="?", type=user_path, default="my_adapter.py", help="(default: my_adapter.py)"
    )
    path = parser.parse_args(argv).file
    if path.suffix != ".py":
        parser.error(f"An adapter is a Python file: name it {path.stem}.py.")
    template = Path(__file__).parent / "templates" / "adapter.py.txt"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.read_text(encoding="utf-8"))
    except FileExistsError:
        parser.error(f"{path} exists already. Give another name.")
    except OSError as error:
        parser.error(f"Cannot write {path}: {error.strerror}.")
    print(f"Wrote {path}. Fill it in, then run: minirl check {path} --quick")
    return 0
