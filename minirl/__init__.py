"""minirl: a conformance suite for deep RL code, and reference PPO, APPO and DQN."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minirl.errors import Interrupted, MinirlError, MinirlWarning

if TYPE_CHECKING:
    from minirl.api.evaluation import evaluate
    from minirl.api.exporting import export
    from minirl.api.from_settings import resume
    from minirl.api.policy import Player, Policy, load, save
    from minirl.api.training import train
    from minirl.api.turns import OneSeat
    from minirl.appo import APPO
    from minirl.core.schedules import Linear, Piecewise
    from minirl.dqn import DQN
    from minirl.ppo import PPO
    from minirl.runner.episodes import Evaluation
    from minirl.store.kept import checkpoints

__all__ = [
    "APPO",
    "DQN",
    "PPO",
    "Evaluation",
    "Interrupted",
    "Linear",
    "MinirlError",
    "MinirlWarning",
    "OneSeat",
    "Piecewise",
    "Player",
    "Policy",
    "checkpoints",
    "evaluate",
    "export",
    "load",
    "resume",
    "save",
    "train",
]

# Imported on first use, so that the suite's kit and `minirl --help` do not wait for torch.
_MODULES = {
    "ppo": ["PPO"],
    "appo": ["APPO"],
    "dqn": ["DQN"],
    "replay": [],
    "masking": [],
    "recurrent": [],
    "atari": [],
    "api.training": ["train"],
    "api.from_settings": ["resume"],
    "api.turns": ["OneSeat"],
    "store.kept": ["checkpoints"],
    "api.evaluation": ["evaluate"],
    "api.exporting": ["export"],
    "runner.episodes": ["Evaluation"],
    "api.policy": ["Player", "Policy", "load", "save"],
    "core.schedules": ["Linear", "Piecewise"],
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"minirl.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"minirl.{module}"), name)
    raise AttributeError(f"module 'minirl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
