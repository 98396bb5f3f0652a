"""A task as a Tianshou algorithm, from the networks that Tianshou ships."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from tianshou.algorithm import DQN, PPO
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory, LRSchedulerFactoryLinear
from tianshou.env.atari.atari_network import DQNet, ScaledObsInputActionReprNet
from tianshou.utils.net.common import Net, Recurrent, get_dict_state_decorator
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, RecurrentActorProb
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from torch.distributions import Independent, Normal

from minirl.testing import Case, Task, Unsupported

HIDDEN = 32


def with_tianshou_keys(masked: Any) -> dict[str, Any]:
    return {"obs": masked["observation"], "mask": masked["action_mask"].astype(bool)}


def wrapped(make_env: Callable[[], gym.Env[Any, Any]], case: Case) -> gym.Env[Any, Any]:
    env = make_env()
    return gym.wrappers.TransformObservation(env, with_tianshou_keys, None) if case.masked else env


def build_algorithm(task: Task) -> Any:
    env: Any = task.make_env()
    space = env.observation_space["observation"] if task.case.masked else env.observation_space
    build = _dqn if task.case.algorithm == "dqn" else _ppo
    return build(task, space, env.action_space).to(task.device)


def _dqn(task: Task, space: Any, actions: Any) -> Any:
    if task.max_grad_norm:
        raise Unsupported("Tianshou's DQN clips no gradients")
    if task.normalize_rewards:
        raise Unsupported("Tianshou's DQN scales no rewards")
    model = _network(space, task.case.recurrent, int(actions.n))
    return DQN(
        policy=DiscreteQLearningPolicy(
            model=model, action_space=actions, eps_training=task.epsilon
        ),
        optim=_optimizer(task, task.rollout_steps // task.gradient_steps),
        gamma=task.gamma,
        n_step_return_horizon=task.case.n_step,
        target_update_freq=task.target_period,
    )


def _ppo(task: Task, space: Any, actions: Any) -> Any:
    return PPO(
        policy=_policy(space, actions, task.case.recurrent),
        critic=DiscreteCritic(preprocess_net=_network(space, task.case.recurrent)),
        optim=_optimizer(task, task.rollout_steps),
        eps_clip=task.clip,
        ent_coef=task.entropy_coef,
        gae_lambda=task.gae_lambda,
        gamma=task.gamma,
        max_grad_norm=task.max_grad_norm,
        return_scaling=task.normalize_rewards,
    )


def _policy(space: Any, actions: Any, recurrent: bool) -> Any:
    if isinstance(actions, gym.spaces.Discrete):
        torso = _network(space, recurrent)
        actor = DiscreteActor(preprocess_net=torso, action_shape=actions.n, softmax_output=False)
        return DiscreteActorPolicy(actor=actor, action_space=actions)
    if not isinstance(actions, gym.spaces.Box):
        raise Unsupported("Tianshou's PPO has actors only for Discrete and Box actions")
    outputs = {"action_shape": actions.shape, "unbounded": True}
    if recurrent:
        sizes = {"layer_num": 1, "state_shape": space.shape, "hidden_layer_size": HIDDEN}
        actor = RecurrentActorProb(**sizes, **outputs)
    else:
        actor = ContinuousActorProbabilistic(preprocess_net=_network(space, False), **outputs)
    return ProbabilisticActorPolicy(
        actor=actor, dist_fn=lambda parts: Independent(Normal(*parts), 1), action_space=actions
    )


def _network(space: Any, recurrent: bool, outputs: int = 0) -> Any:
    """Without `outputs`, a torso that ends in its hidden layer."""
    if isinstance(space, gym.spaces.Dict) and all(s.shape is not None for s in space.values()):
        if recurrent:
            raise Unsupported("Tianshou's Dict decorator flattens a recurrent network's time axis")
        shapes: dict[str, Any] = {key: part.shape for key, part in space.items()}
        if any(len(shape) == 3 for shape in shapes.values()):
            raise Unsupported("Tianshou's Dict decorator flattens images")
        for_dicts, size = get_dict_state_decorator(shapes, list(shapes))
        return for_dicts(Net)(state_shape=size, action_shape=outputs, hidden_sizes=[HIDDEN])
    if not space.shape:
        raise Unsupported("Tianshou's networks take only arrays and flat Dicts")
    if len(space.shape) == 3:
        if space.shape[0] > space.shape[-1]:
            raise Unsupported("Tianshou's CNN takes images with their channels first")
        added = {} if outputs else {"features_only": True, "output_dim_added_layer": HIDDEN}
        return ScaledObsInputActionReprNet(DQNet(*space.shape, outputs, **added))
    if recurrent:
        sizes = {"layer_num": 1, "hidden_layer_size": HIDDEN}
        return Recurrent(state_shape=space.shape, action_shape=outputs or HIDDEN, **sizes)
    return Net(state_shape=space.shape, action_shape=outputs, hidden_sizes=[HIDDEN])


def _optimizer(task: Task, steps_per_tick: int) -> Any:
    """The schedule ticks at each `update()`: once a round in PPO, once a gradient step in DQN."""
    factory = AdamOptimizerFactory(lr=task.lr)
    if task.final_lr == task.lr:
        return factory
    steps_to_zero = round(task.steps * task.lr / (task.lr - task.final_lr))
    schedule = LRSchedulerFactoryLinear(1, steps_to_zero, steps_per_tick)
    return factory.with_lr_scheduler_factory(schedule)
