"""Settings that the user expects, held against those that the audit read."""

import difflib
import math
from collections.abc import Mapping
from typing import NamedTuple

from minirl.audit.findings import ANYTHING, NOT_READ, Check, Result, Setting
from minirl.errors import SettingsError
from minirl.rules import Fault
from minirl.rules.settings import SETTINGS, Value, show_value


class Expectation(NamedTuple):
    name: str
    value: Value

    @property
    def rule(self) -> str:
        return f"expect_{self.name}"


def parse_expectation(text: str, paper: type | None = None) -> Expectation:
    """A user's paper brings settings of its own."""
    settings = SETTINGS | settings_of(paper)
    name, equals, word = (part.strip() for part in text.partition("="))
    if not equals:
        raise SettingsError(f"write --expect NAME=VALUE, as in gamma=0.99, and not {text!r}")
    if name not in settings:
        near = difflib.get_close_matches(name, settings, n=1)
        hint = f"Did you mean {near[0]}?" if near else "`minirl audit --list` shows the settings."
        raise SettingsError(f"--expect: there is no setting {name!r}. {hint}")
    kind = settings[name]
    words: dict[str, Value] = {"true": True, "false": False} if kind is bool else {"none": None}
    words |= {choice: choice for choice in kind} if isinstance(kind, tuple) else {}
    if word.lower() in words:
        return Expectation(name, words[word.lower()])
    try:
        if kind is float and math.isfinite(float(word)):
            return Expectation(name, float(word))
    except ValueError:
        pass
    choices = ", ".join(["a number"] * (kind is float) + list(words))
    raise SettingsError(f"--expect: {name} cannot be {word!r}. It takes one of: {choices}")


def settings_of(paper: type | None) -> dict[str, type | tuple[str, ...]]:
    if paper is None:
        return {}
    from minirl.audit.judges.own_paper import own_settings  # which imports torch

    return own_settings(paper)


def judge_expectation(expectation: Expectation, settings: Mapping[str, Setting]) -> Result:
    name, value = expectation
    check, setting = Check(expectation.rule, f"{name} = {show_value(value)}"), settings.get(name)
    if setting is None or (setting.value == NOT_READ and value is not None):
        fix = "Fix the other findings first, and check that this algorithm has such a setting."
        return check.unread(Fault(f"{name} could not be read", fix))
    found = f"{name} = {show_value(setting.value)}"
    if _agrees(value, setting):
        return check.passed(found)
    if _is_hidden(value, setting):
        text = f"{name} = {show_value(value)} would not have shown in what the audit saw"
        fix = "To have it read, run the script with a value that takes effect sooner."
        return check.unread(Fault(text, fix), ", ".join(filter(None, [found, setting.note])))
    fix = f"Follow {name} from where you set it to where it is used."
    return check.failed(Fault(f"{name} is not what you expect", fix), found, "")


def _is_hidden(value: Value, setting: Setting) -> bool:
    if setting.hidden is None or value is None:
        return False
    low, high = setting.hidden
    return low <= value <= high if type(value) is float else setting.hidden == ANYTHING


def _agrees(value: Value, setting: Setting) -> bool:
    if value is True and isinstance(setting.value, str):  # any of its kinds will do
        return True
    if type(value) is not float or not isinstance(setting.value, int | float):
        return value == setting.value
    low, high = setting.bounds or (setting.value, setting.value)
    return low - setting.precision * abs(low) <= value <= high + setting.precision * abs(high)
