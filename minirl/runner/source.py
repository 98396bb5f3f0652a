"""From whatever the user calls an env (an id, a reference, a factory) to running copies of it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from minirl.atari import Atari, AtariEnvs, Game, ShownAtariEnvs, is_atari, make_games, standard
from minirl.core.spaces import Spec
from minirl.envs.agents import TAKES_TURNS, MultiAgentEnvs, describe_agents, has_agents
from minirl.envs.base import Envs, describe, mask_method, reset_env
from minirl.envs.single import SingleAgentEnvs
from minirl.envs.vector import AnyVectorEnv, VectorEnvs, declared_mode
from minirl.envs.workers import WorkerEnvs
from minirl.errors import EnvError, SettingsError, say
from minirl.system.usercode import import_module, import_object, reference_to
from minirl.system.watchdog import WATCHDOG

# An id, "module:id", "module:factory", "file.py:factory", a factory, or a vector env.
EnvLike = str | Callable[..., Any] | AnyVectorEnv

DEFAULT_FRAME_RATE = 30.0


class EnvSource:
    """Builds one env to learn its `spec`, and can then `open` copies, in any process."""

    def __init__(
        self,
        env: EnvLike,
        kwargs: Mapping[str, Any],
        seed: int,
        saved_atari: Mapping[str, Any] | None = None,
        rendered: bool = False,
        plays_the_id: bool = True,
    ) -> None:
        """With `rendered`, the env is asked for pictures, if it takes a `render_mode`."""
        self.name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
        self.reference, self.agents = reference_to(env), 1
        self.agent_names: list[Any] = []  # of an env for several
        self.rendered, self.frame_rate = rendered, DEFAULT_FRAME_RATE
        self.vector_size: int | None = None  # of a ready-made vector env
        self.is_instance = isinstance(env, VectorEnv)
        self.is_atari_vector = False  # a ready-made one of ale-py's
        self.env_id, self.native = None, False
        if isinstance(env, str) and ":" in env:
            env = _resolve_reference(env)
        if isinstance(env, str) and is_atari(env):
            self.game = gymnasium.spec(env)  # it travels along, since no other process may have it
            if not plays_the_id and Game.of(self.game) != Game.of(standard(self.game)):
                say(f"this run began on the standard game, not on {env}'s variant, and stays on it")
                self.game = standard(self.game)
            if (game := Game.of(self.game)) is not None:
                given = saved_atari or {"full_action_space": game.full_action_space}
                options = Atari(**{**given, **kwargs})
                games = make_games(self.game, options, copies=1, threads=1)
                spaces = games.single_observation_space, games.single_action_space
                spec = Spec(*spaces, atari=options.to_dict(), channel_axis="first")
                self.spec = dataclasses.replace(spec, plays_the_id=plays_the_id)
                self.frame_rate = game.steps_per_second
                return
        if rendered and _takes_render_mode(env):
            kwargs = {**kwargs, "render_mode": "rgb_array"}
        if isinstance(env, str):
            self.env_id = env
            # A registered vector implementation, such as CartPole's, is several times faster.
            self.native = not kwargs and _registered(env).vector_entry_point is not None
        self.factory = _factory(env, kwargs, self.name)
        self.spec = self._describe(seed)

    def _describe(self, seed: int) -> Spec:
        env = self.factory()
        metadata = getattr(env, "metadata", None) or {}
        self.frame_rate = metadata.get("render_fps") or self.frame_rate
        try:
            if isinstance(env, VectorEnv):
                self.vector_size = env.num_envs
                self.is_atari_vector = type(env.unwrapped).__name__ == "AtariVectorEnv"
                if type(env) is SyncVectorEnv:
                    return SingleAgentEnvs.describe(env.envs[0], seed)
                return VectorEnvs.describe(env, seed)
            if hasattr(env, "agent_iter"):
                raise EnvError(f"this env takes turns. {TAKES_TURNS}; or use its parallel_env()")
            _require(env, "reset", "step")
            obs, info = reset_env(env, seed)
            if has_agents(env, obs):
                spec, self.agent_names = describe_agents(env, obs, info)
                self.agents = len(self.agent_names)
                return spec
            _require(env, "observation_space", "action_space")
            return describe(env.observation_space, env.action_space, obs, info, mask_method(env))
        except EnvError as error:
            raise EnvError(f"{self.name}: {error}") from None
        finally:
            if not self.is_instance and hasattr(env, "close"):
                env.close()

    def read_with(
        self, channel_axis: str | None, info_keys: tuple[str, ...], trained: Spec | None = None
    ) -> None:
        """Add to the spec what only the user can say, or a network that has been `trained`."""
        if self.spec.atari and channel_axis == "last":
            raise SettingsError(
                "Atari frames come with their channels first: leave out channel_axis"
            )
        axis = channel_axis or self.spec.channel_axis
        if trained is not None:
            self.spec, axis = self.spec.read_like(trained), axis or trained.channel_axis
        self.spec = dataclasses.replace(self.spec, channel_axis=axis, info_keys=info_keys)

    def mismatches(self, trained: Spec) -> list[str]:
        """Why a network that was built for another env cannot act in this one."""
        lacks_mask = trained.masked and not self.spec.masked
        return self.spec.differences(trained) + ["it gives no action mask"] * lacks_mask

    @property
    def can_use_workers(self) -> bool:
        return not (self.vector_size or self.spec.atari)

    def shared_instance_error(self, use: str) -> SettingsError:
        return SettingsError(
            f"a vector env that is already built cannot be used with {use}, which needs "
            "another one. Pass a function that builds it"
        )

    def columns(self, copies: int) -> int:
        """The width of the rows that `open(copies)` gives."""
        return self.vector_size or copies * self.agents

    def open(self, copies: int, workers: int = 0, threads: int = 1, timeout: float = 300) -> Envs:
        if self.spec.atari is not None:
            kind = ShownAtariEnvs if self.rendered else AtariEnvs
            return kind(self.game, self.spec, copies, threads)
        if workers:
            shape = copies, self.agents
            return WorkerEnvs(self.name, self.spec, self._open_copies, shape, workers, timeout)
        if self.native and self.env_id:
            env = gymnasium.make_vec(self.env_id, copies, vectorization_mode="vector_entry_point")
            if declared_mode(env) is not None:
                return VectorEnvs(self.name, self.spec, env)
            env.close()
        if self.vector_size is None:
            return self._open_copies(copies)
        env = self.factory()
        if type(env) is not SyncVectorEnv:
            return VectorEnvs(self.name, self.spec, env, owned=not self.is_instance)
        # Stepping its envs directly avoids its traps, such as a `final_obs` that is not copied.
        return SingleAgentEnvs(self.name, self.spec, env.envs, owned=not self.is_instance)

    def _open_copies(self, copies: int) -> Envs:
        envs = []
        for _ in range(copies):
            envs.append(self.factory())
            WATCHDOG.heartbeat()
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < copies:
            raise EnvError(f"{self.name} returns the same env each time. It must build a new one")
        if self.agent_names:
            return MultiAgentEnvs(self.name, self.spec, envs, self.agent_names)
        return SingleAgentEnvs(self.name, self.spec, envs)


def _takes_render_mode(env: Any) -> bool:
    if isinstance(env, str) and (env := _registered(env).entry_point) and isinstance(env, str):
        env = gymnasium.envs.registration.load_env_creator(env)
    try:
        inspect.signature(env).bind_partial(render_mode=None)
    except TypeError:
        return False
    return True


def _require(env: Any, *names: str) -> None:
    for name in names:
        if not hasattr(env, name):
            raise EnvError(f"it gave a {type(env).__name__}, which has no {name}")


def _resolve_reference(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if name.isidentifier():
        return import_object(reference)
    import_module(where)  # Gymnasium's "module:Id-v0": importing the module registers the id
    return name


def _registered(env_id: str) -> gymnasium.envs.registration.EnvSpec:
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        versions = [known for known in gymnasium.registry if known.startswith(f"{env_id}-v")]
        reason = f"did you mean {versions[-1]}?" if versions else error
        raise SettingsError(
            f"unknown env {env_id!r}: {reason} Your own env is given as module:Class or "
            "file.py:factory"
        ) from None


def _factory(env: Any, kwargs: Mapping[str, Any], name: str) -> Callable[[], Any]:
    if isinstance(env, str):
        # The registration travels along, since another process may not have made it.
        # Our own checks replace Gymnasium's, which reject some envs that are merely sloppy.
        registration = dataclasses.replace(_registered(env), disable_env_checker=True)
        return partial(_make, registration, kwargs)
    if isinstance(env, VectorEnv):
        if kwargs:
            raise SettingsError("env_kwargs have no effect on a vector env that is already built")
        return lambda: env
    if not callable(env):
        maker = "gymnasium.make" if getattr(env, "spec", None) else name
        raise SettingsError(
            f"env must be an id or a factory, not a {name} object: every copy needs its own. "
            f"Pass a function that builds it, as in lambda: {maker}(...)"
        )
    try:
        inspect.signature(env).bind(**kwargs)
    except TypeError as error:
        raise SettingsError(f"cannot call {name} with env_kwargs {dict(kwargs)}: {error}") from None
    return partial(env, **kwargs)


def _make(registration: gymnasium.envs.registration.EnvSpec, kwargs: Mapping[str, Any]) -> Any:
    try:
        return gymnasium.make(registration, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise SettingsError(f"cannot build {registration.id}: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise SettingsError(f"{registration.id} does not take these env_kwargs: {error}") from None
