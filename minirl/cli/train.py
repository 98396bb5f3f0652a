"""`minirl train`: settings from a saved run, a preset, a file and flags, in rising precedence."""

import argparse
from typing import Any

from minirl.api.from_settings import CODE, KWARGS, saved_settings, train_from
from minirl.api.training import find_config_class
from minirl.cli import flags
from minirl.core.config import Config
from minirl.errors import SettingsError
from minirl.nightly.jobs import preset_settings
from minirl.runner.job import Options
from minirl.store.runfiles import read_settings, table
from minirl.system.paths import user_path

EPILOG = """A switch is turned off as --no-NAME. Rates and coefficients take a number,
linear:START,END[,STEPS] or piecewise:STEP=VALUE,STEP=VALUE,... Defaults are in brackets."""


def main(argv: list[str]) -> int:
    named = {"algorithm": argv[0]} if argv and not argv[0].startswith("-") else {}
    argv = argv[len(named) :]
    early = flags.parse(_parser(None), [word for word in argv if word not in ("-h", "--help")])
    settings = _stored_settings(early | named) | named
    if "algorithm" not in settings:
        _parser(None).parse_known_args(argv)  # may be --help
        raise SettingsError(
            "say what to train: minirl train ppo|appo|dqn|FILE.py --env ID --steps N"
        )
    kind = find_config_class(str(settings["algorithm"]))
    given = flags.parse(_parser(kind), argv)
    kwargs = {
        name: flags.env_kwargs(settings.get(name, {}), given.get(name, [])) for name in KWARGS
    }
    settings |= {name: given[name] for name in given if name not in ("config", "preset")}
    for name in CODE:
        if name in settings and not (name == "model" and isinstance(settings[name], dict)):
            settings[name] = str(settings[name])  # `train` explains RLlib's table for a model
    train_from(settings | kwargs)
    return 0


def _parser(kind: type[Config] | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minirl train",
        usage="%(prog)s ppo|appo|dqn|FILE.py --env ENV --steps N [--out DIR] [SETTINGS]",
        description=kind.__doc__
        if kind
        else "Name an algorithm before --help to see its settings.",
        epilog=EPILOG,
        allow_abbrev=False,
    )
    flags.add_env_flags(parser)
    optional: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("--eval-env", metavar="ENV", help="for evaluations [--env]", **optional)
    parser.add_argument(
        "--eval-env-kwargs",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="arguments for that env; without --eval-env, they go on top of --env-kwargs",
        **optional,
    )
    parser.add_argument("--start-from", metavar="PATH", help="a saved policy's weights", **optional)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings", **optional)
    parser.add_argument("--preset", metavar="JOB", help="a nightly job's settings", **optional)
    flags.add_fields(parser, "the run", Options)
    if kind is not None:
        flags.add_fields(parser, "the algorithm", kind)
    return parser


def _stored_settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = preset_settings(given["preset"]) if "preset" in given else {}
    if "config" in given:
        settings = _merge(settings, read_settings(user_path(given["config"])))
    asked = settings | given
    if str(asked.get("resume")).lower() != "true" or "out" not in asked:
        return settings
    return _merge(
        saved_settings(user_path(str(asked["out"])), asked, how="{flag}{value}"), settings
    )


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    kwargs = {name: table(old.get(name, {})) | table(new.get(name, {})) for name in KWARGS}
    return old | new | kwargs
