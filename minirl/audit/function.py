"""Audits a function in place of a script, in a process of its own."""

import math
import pickle
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym

from minirl.audit.envs import EnvFactory
from minirl.audit.expectations import parse_expectation, settings_of
from minirl.audit.report import report_of, require_guard
from minirl.audit.script import Request
from minirl.audit.session import as_paper, listen
from minirl.errors import SettingsError
from minirl.rules.options import Options
from minirl.rules.report import Report

Trainer = Callable[[EnvFactory], object]


def audit(
    train: Trainer,
    *,
    observation_space: gym.Space[Any] | None = None,
    action_space: gym.Space[Any] | None = None,
    masked: bool = False,
    algorithm: str | None = None,
    paper: type | str | Path | None = None,
    expect: Mapping[str, object] | None = None,
    known: str | Path | None = None,
    seed: int = 0,
    max_seconds: float = 300,
    max_warm_up: float = math.inf,
    gpu: bool = False,
    guard: str | None = None,
    require: int = 0,
) -> Report:
    """Calls `train(make_env)`, and ends it once the audit has read enough.

    By default an observation is 8 numbers, and there are 4 actions. A function that has not trained
    after `max_warm_up` env steps is given up. The other arguments are those of `minirl audit`.
    """
    observations = gym.spaces.Box(-1, 1, (8,)) if observation_space is None else observation_space
    actions = gym.spaces.Discrete(4) if action_space is None else action_space
    _require(callable(train), f"train must be a function that takes an env factory, not {train!r}")
    for space in observations, actions:
        _require(isinstance(space, gym.Space), f"give a gymnasium space, and not {space!r}")
    has_choices = isinstance(actions, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    _require(
        has_choices or not masked, f"masks need Discrete or MultiDiscrete actions, not {actions}"
    )
    require_guard(guard)
    paper = as_paper(paper)
    given: dict[str, Any] = dict(known=known, seed=seed, max_seconds=max_seconds, require=require)
    options = Options(algorithm=algorithm, own_settings=settings_of(paper), **given)
    expectations = [parse_expectation(f"{k}={value}", paper) for k, value in (expect or {}).items()]

    call = pickle.dumps(sys.path) + _pickled(train, EnvFactory(observations, actions, masked))
    command = [sys.executable, "-P", str(Path(__file__).with_name("host.py"))]
    request = Request(command, None, seed, gpu, guard, attachment=call)
    outcome = listen(request, algorithm, max_seconds, max_warm_up, paper=paper)
    return report_of([getattr(train, "__name__", "train")], outcome, options, expectations)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise SettingsError(problem)


def _pickled(train: Trainer, make_env: EnvFactory) -> bytes:
    """Pytest may have loaded the function's file under a name that cannot be imported."""
    module = sys.modules.get(getattr(train, "func", train).__module__)
    package = getattr(module, "__name__", "minirl").partition(".")[0]
    by_value = package not in ("__main__", "minirl") and PathFinder.find_spec(package) is None
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps((train, make_env)))
    except (pickle.PicklingError, TypeError) as error:
        raise SettingsError(
            f"the function cannot be sent to the audit's process ({error}). Let it build its "
            "models, files and connections itself"
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
