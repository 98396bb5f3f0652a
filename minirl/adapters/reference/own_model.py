"""`minirl check --model`: the reference, with the user's model in place of its own network."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import nn

import minirl
from minirl.api.policy import Policy
from minirl.core.config import Config
from minirl.core.spaces import Spec
from minirl.core.user_modules import build_module
from minirl.errors import ModelShapeError, SettingsError
from minirl.models.whole import UserModel
from minirl.system.usercode import import_object
from minirl.testing import Unsupported

OBSERVATIONS = Box(0, 1, (9,)), Box(0, 255, (3, 84, 84), np.uint8)
ACTIONS = Discrete(3), Box(-1, 1, (2,))


def require_usable(model: str, algorithms: list[str]) -> None:
    """Or else the checks that train nothing would pass, and the others be unsupported."""
    if isinstance(import_object(model), nn.Module):
        raise SettingsError(
            "--model must build a model from (observation_space, action_space), since the probes' "
            "spaces differ. A module that is already built can be audited"
        )
    misfits = []
    for spec in (Spec(seen, acted) for seen in OBSERVATIONS for acted in ACTIONS):
        for algorithm in algorithms:
            try:
                UserModel(spec, model, gives_q_values=algorithm == "dqn")
            except Exception as error:
                misfits.append(error)
            else:
                return
    raise SettingsError(f"the model must fit the spaces that it is given, but {misfits[0]}")


def train(config: Config, *arguments: Any, **options: Any) -> Policy:
    """`minirl.train`, for the cases that the model is made for."""

    def factory(observation_space: Space[Any], action_space: Space[Any]) -> nn.Module:
        try:
            module = build_module(model, "model", observation_space, action_space)
        except Exception as error:
            raise Unsupported(f"the model is not for these spaces: {error!r}") from None
        if hasattr(module, "initial_state") != config.recurrent:
            raise Unsupported(f"the model has {'no' if config.recurrent else 'a'} memory")
        return module

    model = options.pop("model")
    try:
        return minirl.train(config, *arguments, model=factory, **options)
    except ModelShapeError as error:
        what = "Q-values" if hasattr(config, "dueling") else "policy and value"
        raise Unsupported(f"the model gives no {what} for this probe's spaces") from error
