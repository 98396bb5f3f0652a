"""`minirl train`: settings from a saved run, a preset, a file and flags, in rising precedence."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from minirl.cli import flags
from minirl.core.config import Config
from minirl.core.settings import unknown_setting
from minirl.errors import SettingsError
from minirl.nightly.jobs import preset_settings
from minirl.runner.job import Options
from minirl.store.folder import RunFolder
from minirl.store.runfiles import SETTINGS, read_settings
from minirl.training import ALGORITHMS, find_config_class, train

EPILOG = """A switch is turned off as --no-NAME. Rates and coefficients take a number,
linear:START,END[,STEPS] or piecewise:STEP=VALUE,STEP=VALUE,... Defaults are in brackets."""
INPUTS = ("algorithm", "env", "env_kwargs", "encoder")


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
    kwargs = flags.env_kwargs(settings.get("env_kwargs", {}), given.get("env_kwargs", []))
    settings |= {name: given[name] for name in given if name not in ("config", "preset")}
    config, options = _check(kind, settings)
    env, encoder = str(settings["env"]), settings.get("encoder")
    train(config, env, env_kwargs=kwargs, encoder=encoder, **dataclasses.asdict(options))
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
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings", **optional)
    parser.add_argument("--preset", metavar="JOB", help="a nightly job's settings", **optional)
    flags.add_fields(parser, "the run", Options)
    if kind is not None:
        flags.add_fields(parser, "the algorithm", kind)
    return parser


def _stored_settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = preset_settings(given["preset"]) if "preset" in given else {}
    if "config" in given:
        settings = _merge(settings, read_settings(Path(given["config"])))
    asked = settings | given
    path = Path(str(asked.get("out")), SETTINGS)
    if str(asked.get("resume")).lower() != "true" or "out" not in asked:
        return settings
    RunFolder(path.parent).check(resume=True, overwrite=False)
    saved = read_settings(path) if path.is_file() else {}
    algorithms = {str(each.get("algorithm")).lower() for each in (saved, asked)}
    if len(algorithms & set(ALGORITHMS)) > 1:
        raise SettingsError(f"{path.parent} is a run of {saved['algorithm']}: resume it as that")
    for name in ("algorithm", "env", "encoder"):  # a run folder may come from anyone
        if name not in asked and flags.names_code(str(saved.get(name))):
            flag = "" if name == "algorithm" else f"--{name} "
            raise SettingsError(
                f"this run's {name} is code, which is never imported unasked: "
                f"give it again, as in {flag}{saved[name]}"
            )
    return _merge(saved, settings)


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    kwargs = [flags.table(settings.get("env_kwargs", {})) for settings in (old, new)]
    return old | new | {"env_kwargs": kwargs[0] | kwargs[1]}


def _check(kind: type[Config], settings: dict[str, Any]) -> tuple[Config, Options]:
    """Build both, or report everything that is wrong with either."""
    problems = [f"--{name} is needed" for name in ("env", "steps") if name not in settings]
    known, built = list(INPUTS), list[Any]()
    for part in (kind, Options):
        names = [field.name for field in dataclasses.fields(part)]
        known += names
        try:
            built.append(part(**{name: settings[name] for name in names if name in settings}))
        except SettingsError as error:
            problems += error.problems
    problems += [unknown_setting(n, kind.__name__, known) for n in settings if n not in known]
    if problems:
        raise SettingsError(*problems)
    return built[0], built[1]
