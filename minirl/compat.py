"""Keeps programs working that use the names of an earlier release. Nothing in minirl uses them.

An import hook gives each moved module its old name too. It also hands back to a module, as that is
loaded, the names and methods that it has lost.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

# Old name: new name. All are below `minirl`.
MOVED_MODULES = {
    "adapters._hooks": "adapters.hooks",
    "adapters._reference_atari": "adapters.reference.atari_view",
    "adapters._reference_replay": "adapters.reference.replay_view",
    "adapters._rllib_config": "adapters.rllib.config",
    "adapters._rllib_inference": "adapters.rllib.inference",
    "adapters._rllib_local": "adapters.rllib.local",
    "adapters._rllib_replay": "adapters.rllib.replay_view",
    "adapters._tianshou_algorithm": "adapters.tianshou.algorithm",
    "adapters._tianshou_views": "adapters.tianshou.views",
    "adapters._torchrl_envs": "adapters.torchrl.envs",
    "adapters._torchrl_learners": "adapters.torchrl.learners",
    "adapters._torchrl_views": "adapters.torchrl.views",
    "core.actors": "runner.actors",
    "core.checkpoint": "store.checkpoint",
    "core.folder": "store.folder",
    "core.job": "runner.job",
    "core.memory": "system.memory",
    "core.processes": "system.processes",
    "core.progress": "runner.progress",
    "core.rollout": "runner.rollout",
    "core.run": "runner.run",
    "core.runfiles": "store.runfiles",
    "core.seeding": "runner.seeding",
    "core.storage": "runner.resuming",
    "core.supervisor": "runner.launching",
    "core.usercode": "system.usercode",
    "envs.source": "runner.source",
    "testing.bench": "testing.host.bench",
    "testing.catalogue": "testing.reports.catalogue",
    "testing.messages": "testing.host.messages",
    "testing.page": "testing.reports.page",
    "testing.remote": "testing.host.remote",
    "testing.report": "testing.reports.summary",
    "testing.terminal": "testing.reports.terminal",
    "testing.worker": "testing.host.worker",
}

# The module that lost them: {name: the module that has it now}.
MOVED_NAMES = {
    "adapters.sb3": dict.fromkeys(["ONE_FLOAT", "FOUR_ACTIONS"], "adapters.sb3.views"),
    "cli.flags": dict.fromkeys(["table", "names_code"], "store.runfiles"),
    "cli.train": {"INPUTS": "from_settings"},
    "core.batch": {"minibatches": "ppo"},
    "core.distributions": {"EpsilonGreedy": "dqn"},
    "core.encoders": {"UserEncoder": "core.user_modules"},
    "core.learners": dict.fromkeys(
        ["choose_devices", "torchrun_size", "join_torchrun", "join_local"], "runner.devices"
    ),
    "core.networks": {"QNetwork": "dqn", "update_target": "dqn"},
    "core.settings": {"OTHER_NAMES": "core.other_names"},
    "evaluation": {
        "MAX_COPIES": "runner.episodes",
        "MAX_EPISODE_STEPS": "core.config",
        "play_episodes": "compat",
    },
    "runner.actors": {"Actors": "compat"},
    "runner.progress": dict.fromkeys(["Display", "SECONDS_BETWEEN_LINES"], "runner.display"),
    "store.checkpoint": {"NETWORKS": "policy", "unpack_network": "policy"},
    "system.processes": dict.fromkeys(["STOP_SIGNALS", "handling_stop_signals"], "system.signals"),
    "testing.host": {"Host": "testing.host.process", "main": "testing.host.process"},
}


# What changed its shape


class Actors:
    def __init__(self, run: Any, count: int, minibatch_size: int, max_lag: int | None) -> None:
        self.run, self.pool = run, run.start_actors(count, minibatch_size, max_lag)

    def collect(self) -> Any:
        return self.run.collect_from(self.pool)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("pool"), name)


def play_episodes(network: Any, source: Any, episodes: int, seed: int, greedy: bool) -> Any:
    played = _find("runner.episodes").Evaluator(source, episodes, greedy).play(network, seed)
    return [episode.score for episode in played], [episode.length for episode in played]


class _Learners:
    def standardize(self, values: Any, valid: Any) -> Any:
        return _find("core.normalization").standardize(values, valid, self)


class _Run:
    @property
    def scale_rewards(self: Any) -> Any:
        return self.tally.reward_scaler

    def now(self: Any, setting: Any) -> Any:
        return vars(self)["now"](setting)

    def env_opener(self: Any, threads: int) -> Any:
        return self.job.env_opener(threads)

    def record(self: Any, rollouts: Any) -> None:
        self.steps += self.tally.add(rollouts, self.network)

    def multiples_passed(self: Any, period: float, after: int = 0) -> Any:
        return _find("dqn").updates_due(max(self.now.step, after), self.steps, period)


class _Parent:
    def deadline(self, seconds: float) -> Any:
        return _find("system.watchdog").WATCHDOG.watching(seconds)


class _RunFolder:
    @property
    def events(self: Any) -> Any:
        return self.event_file.path


# The module: its class, and a class with the members that that one has lost.
LOST_MEMBERS = {
    "core.learners": ("Learners", _Learners),
    "runner.run": ("Run", _Run),
    "store.folder": ("RunFolder", _RunFolder),
    "system.processes": ("Parent", _Parent),
}


# The import hook


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, _, short = name.partition(".")
        if package != "minirl":
            return None
        if short in MOVED_MODULES:
            return ModuleSpec(name, _Alias(name, __file__), origin=__file__)
        if not (_lost_names(short) or short in LOST_MEMBERS):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Restorer(name, spec.origin)
        return spec


class _Alias(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """The import returns whatever it then finds under the old name."""
        sys.modules[self.name] = _find(MOVED_MODULES[self.name.removeprefix("minirl.")])

    def get_code(self, fullname: str) -> CodeType:
        """For `python -m OLD_NAME`."""
        new = "minirl." + MOVED_MODULES[fullname.removeprefix("minirl.")]
        return compile(f"import runpy; runpy.run_module({new!r}, None, '__main__')", new, "exec")


class _Restorer(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        short = self.name.removeprefix("minirl.")
        vars(module)["__getattr__"] = _fallback(module, _lost_names(short))
        if short in LOST_MEMBERS:
            owner, members = LOST_MEMBERS[short]
            for name in filter(lambda name: not name.startswith("_"), vars(members)):
                setattr(getattr(module, owner), name, vars(members)[name])


def _lost_names(short: str) -> list[str]:
    """A package's moved modules are among them."""
    parts = (old.rpartition(".") for old in MOVED_MODULES)
    return [*MOVED_NAMES.get(short, ()), *(last for parent, _, last in parts if parent == short)]


def _fallback(module: ModuleType, lost: list[str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. It imports only when asked, since most names moved upwards."""
    short = module.__name__.removeprefix("minirl.")

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [one for one in [*vars(module), *MOVED_NAMES.get(short, ())] if one[0] != "_"]
        if name not in lost:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        if name in MOVED_NAMES.get(short, ()):
            return getattr(_find(MOVED_NAMES[short][name]), name)
        return _find(f"{short}.{name}")

    return find


def _find(short: str) -> Any:
    return import_module(f"minirl.{short}")
