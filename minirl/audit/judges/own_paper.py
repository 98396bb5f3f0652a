"""Loads a user's paper, and says what is wrong with one that cannot be used."""

import runpy
import traceback
from difflib import get_close_matches
from pathlib import Path
from types import CodeType
from typing import Any

from minirl.audit.engine.model import settings_of
from minirl.audit.engine.settings import Choice, Number, Threshold
from minirl.audit.papers import Paper
from minirl.errors import SettingsError
from minirl.rules.settings import SETTINGS
from minirl.system.paths import user_path

FUNCTIONS = "target", "value_loss", "policy_loss"


def load_paper(given: Any) -> type[Paper]:
    paper = _from_file(user_path(given)) if isinstance(given, str | Path) else given
    if not (isinstance(paper, type) and issubclass(paper, Paper)):
        raise SettingsError(f"a paper is a class that starts from one of minirl's, not {paper!r}")
    if not any(hasattr(paper, function) for function in FUNCTIONS):
        raise SettingsError(f"{paper.__name__} needs one of the functions {', '.join(FUNCTIONS)}")
    if paper.data not in ("", "rollouts", "fragments", "replay"):
        raise SettingsError(f'{paper.__name__}.data must be "rollouts", "fragments" or "replay"')
    _require_used(paper)
    return paper


def _from_file(path: Path) -> type:
    """The one paper of the file that no other there starts from."""
    if not path.is_file():
        raise SettingsError(f"--paper: there is no file {path}")
    try:
        names = runpy.run_path(str(path.resolve()), run_name=str(path.resolve()))
    except (Exception, SystemExit) as error:
        raise mistake(str(path.resolve()), f"{type(error).__name__}: {error}", error) from None
    papers = {
        k for k in names.values() if isinstance(k, type) and k.__module__ == names["__name__"]
    }
    papers = {kind for kind in papers if issubclass(kind, Paper)}
    papers -= {base for paper in papers for base in paper.__mro__[1:]}
    if len(papers) != 1:
        raise SettingsError(
            f"{path} must define one paper, as in `class Mine(DQN):`, and has {len(papers)}. "
            "Import the one to start from out of minirl.audit.papers"
        )
    return papers.pop()


def own_names(paper: type) -> list[str]:
    """What the user's classes define."""
    own = [kind for kind in paper.__mro__[:-1] if not kind.__module__.startswith("minirl.")]
    return [name for kind in own for name in vars(kind) if not name.startswith("_")]


def own_functions(paper: type) -> list[str]:
    return [name for name in own_names(paper) if callable(getattr(paper, name))]


def _require_used(paper: type) -> None:
    """A function whose name is misspelt replaces none, and would be ignored without a word."""
    ours = (vars(kind) for kind in paper.__mro__ if kind.__module__.startswith("minirl."))
    known = {*FUNCTIONS, *(name for names in ours for name in names)}
    for name in sorted({*own_names(paper)} & {*SETTINGS} - known):
        raise SettingsError(f"the audit has a setting `{name}` of its own. Give yours another name")
    codes = [getattr(getattr(paper, name), "__code__", None) for name in own_names(paper)]
    for code in filter(None, codes):  # which grows by the lambdas and comprehensions in each
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    called = {name for code in filter(None, codes) for name in code.co_names}
    for name in sorted(set(own_names(paper)) - known - called):
        near = "".join(f" Did you mean `{one}`?" for one in get_close_matches(name, known, 1))
        raise SettingsError(f"{paper.__name__} defines `{name}`, which nothing uses.{near}")


def own_settings(paper: type) -> dict[str, Any]:
    """The kind of each, as in `minirl.rules.settings.SETTINGS`."""
    kinds: dict[str, Any] = {}
    for name, setting in settings_of(paper).items():
        if name in own_names(paper) and isinstance(setting, Number | Threshold | Choice):
            values = setting.values if isinstance(setting, Choice) else [0.0]
            words = tuple(value.lower() for value in values if isinstance(value, str))
            kinds[name] = words or (bool if isinstance(values[0], bool) else float)
    return kinds


def mistake(file: str, text: str, error: BaseException | None) -> SettingsError:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == file]
    return SettingsError(f"{file}{''.join(lines[-1:])}: {text}")
