"""The `minirl` command. Each subcommand is imported when it is used, and so is torch."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

from minirl.errors import Aborted, Interrupted, MinirlError, MinirlWarning, SettingsError
from minirl.version import VERSION

# name: (module, function, summary)
COMMANDS = {
    "audit": ("minirl.audit.command", "main", "read what a torch RL script computes, unedited"),
    "check": ("minirl.testing.command", "main", "run the conformance suite on an RL library"),
    "new-adapter": ("minirl.testing.command", "new_adapter", "start an adapter for your trainer"),
    "train": ("minirl.cli.train", "main", "train PPO, APPO, DQN, or your own copy of one"),
    "eval": ("minirl.cli.eval", "main", "play a saved policy, and print its mean return"),
    "export": ("minirl.cli.export", "main", "write a policy as a .pt2 or .onnx file, to ship"),
    "copy": ("minirl.cli.copy", "main", "write out PPO, APPO or DQN as a script that stands alone"),
    "plot": ("minirl.cli.plot", "main", "draw learning curves, with a band over seeds"),
    "nightly": ("minirl.cli.nightly", "main", "run the slow jobs that assert convergence"),
}


def main(argv: list[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(f"minirl {VERSION}")
        return 0
    if name not in COMMANDS:
        asked = name in ("-h", "--help")
        text = _usage() if asked else f"minirl: there is no command {name!r}\n\n{_usage()}"
        print(text, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    module, function, _ = COMMANDS[name]
    if name == "train" and argv is None:
        _own_this_process()
    try:
        with _plain_warnings():
            return int(getattr(import_module(module), function)(arguments))
    except MinirlError as error:
        print(f"minirl: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except Interrupted as interruption:
        print(f"minirl: {interruption}", file=sys.stderr)
        return 128 + interruption.signal_number
    except Aborted as abortion:
        print("minirl: stopped at once, with nothing more saved", file=sys.stderr)
        return 128 + abortion.signal_number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would meet it again in its last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def train_file(path: str) -> NoReturn:
    """`minirl train PATH`, with this script's own arguments."""
    sys.argv[1:1] = "train", path
    sys.exit(main())


def _own_this_process() -> None:
    """It is no notebook, so a stall or a second signal may end it."""
    from minirl.system.signals import exit_on_a_second_signal
    from minirl.system.watchdog import WATCHDOG

    WATCHDOG.own_this_process(sys.stderr, heading="minirl: error: the run ")
    exit_on_a_second_signal()


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """minirl's own are for the user, and need no file or line."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is MinirlWarning:
            print(f"minirl: warning: {message}", file=sys.stderr)
        else:
            usual(message, category, *where)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _usage() -> str:
    lines = [f"  {name:<13}{summary}" for name, (_, _, summary) in COMMANDS.items()]
    ending = "`minirl COMMAND --help` lists a command's options."
    return "\n".join(["usage: minirl COMMAND [OPTIONS]", "", *lines, "", ending])
