"""APPO in one file, with actor processes, action masks, an LSTM and several learners.

It is IMPACT (Luo et al., 2020) on the V-trace of IMPALA (Espeholt et al., 2018), as in RLlib. The
*behaviour* policy played, the *online* one is trained, and the *target* is a copy of that.

    python appo.py
    python appo.py --env Taxi-v4 --recurrent
    torchrun --nproc-per-node 2 appo.py

Experience is time-major rows, [T, B]. Gymnasium spends the step after an ending on the reset, so an
episode's final observation gets a row of its own, which is not `valid` and is in no loss. A step
then always leads to the next row, and one at a time limit bootstraps from it like any other.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.utils import parameters_to_vector, vector_to_parameters


@dataclass(frozen=True)
class Config:
    env: str = "CartPole-v1"
    steps: int = 150_000  # env steps, over all learners
    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"  # actors play on the CPU
    actors: int = 2  # processes, of each learner
    num_envs: int = 10  # of each actor
    rollout_length: int = 25
    buffer_batches: int = 4  # in the circular buffer
    epochs: int = 2  # times that each batch is trained on
    target_every_updates: int = 8
    lr: float = 1e-3  # falls to zero
    gamma: float = 0.99
    lam: float = 1.0  # shortens V-trace's traces
    rho_max: float = 1.0  # limit of V-trace's weights
    target_ratio_max: float = 2.0  # limit of behaviour / target
    clip: float = 0.4
    value_coef: float = 0.25
    entropy_coef: float = 0.01
    max_grad_norm: float = 0.5
    reward_scale: float = 0.1  # a critic learns values near 10 sooner than values near 100
    hidden_size: int = 64
    recurrent: bool = False

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_zero = value == 0 and name not in ("seed", "lam", "entropy_coef")
            if type(value) in (int, float) and (value < 0 or is_zero):
                raise SystemExit(f"{name} cannot be {value}")
        if self.device not in ("cpu", "cuda") or max(self.gamma, self.lam) > 1:
            raise SystemExit("device must be cpu or cuda, and gamma and lam at most 1")
        if self.epochs == 1 and self.buffer_batches not in (1, Config.buffer_batches):
            raise SystemExit("buffer_batches has no effect with one epoch")


class Rows(NamedTuple):
    """Each is [T, B, ...], or [B, ...] for one row."""

    obs: Tensor
    mask: Tensor  # the legal actions
    first: Tensor  # of an episode
    valid: Tensor  # false for an episode's final observation
    state: Tensor  # the memory before this row; empty without one
    action: Tensor = torch.zeros(0)  # these five are known once the row has been played
    log_prob: Tensor = torch.zeros(0)
    reward: Tensor = torch.zeros(0)
    terminated: Tensor = torch.zeros(0)  # nothing follows, so the future is worth zero
    truncated: Tensor = torch.zeros(0)  # a time limit, after which the future still has a value

    def at(self, index: Any) -> "Rows":
        return Rows(*(field[index] for field in self))


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Tower(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float, config: Config) -> None:
        super().__init__()
        size = config.hidden_size
        self.mlp = nn.Sequential(linear(inputs, size), nn.Tanh(), linear(size, size), nn.Tanh())
        self.lstm = nn.LSTMCell(size, size) if config.recurrent else None
        self.head = linear(size, outputs, gain)

    def forward(self, obs: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """obs [T, B, F], first [T, B], state [B, S] -> [T, B, outputs], and the state after."""
        features = self.mlp(obs)
        if self.lstm is not None:
            remembered = []
            for row, is_first in zip(features, first, strict=True):
                # Cleared before a first row, so that a final one still has its episode's memory.
                h, c = self.lstm(row, state.masked_fill(is_first[:, None], 0).chunk(2, dim=1))
                state = torch.cat([h, c], dim=1)
                remembered.append(h)
            features = torch.stack(remembered)
        return self.head(features), state


class ActorCritic(nn.Module):
    def __init__(self, env: Any, config: Config) -> None:
        super().__init__()
        self.actor = Tower(env.observation_space.shape[0], env.action_space.n, 0.01, config)
        self.critic = Tower(env.observation_space.shape[0], 1, 1.0, config)
        self.state_size = 4 * config.hidden_size * config.recurrent  # h and c, of both

    def forward(self, rows: Rows) -> tuple[Categorical, Tensor, Tensor]:
        """-> the policy and the values, [T, B], and the state after the last row."""
        actor_state, critic_state = rows.state[0].tensor_split(2, dim=1)
        logits, actor_state = self.actor(rows.obs, rows.first, actor_state)
        values, critic_state = self.critic(rows.obs, rows.first, critic_state)
        policy = Categorical(logits=logits.masked_fill(~rows.mask, torch.finfo(logits.dtype).min))
        return policy, values.squeeze(-1), torch.cat([actor_state, critic_state], dim=1)


class Masks(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the info hold one thing, the mask: the env's own, if it has any, or else all true."""

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        self.is_in_info = "action_mask" in info
        return obs, self.read(info, terminated=False)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self.read(info, terminated)

    def read(self, info: Any, terminated: bool) -> Any:
        mask = np.ones(self.action_space.n)  # type: ignore[attr-defined]
        if not terminated:  # a finished game need not say what is legal
            method = self.has_wrapper_attr("action_masks") and self.get_wrapper_attr("action_masks")
            mask = method() if method else info.get("action_mask", mask)
            if not np.any(mask) or self.is_in_info != ("action_mask" in info):
                raise SystemExit("A mask is needed at each reset and step, with a legal action")
        return {"mask": np.array(mask, bool)}


def make_env(name: str) -> gym.Env[Any, Any]:
    env = gym.make(name)
    seen, actions = env.observation_space, env.action_space
    if not isinstance(seen, Box | Discrete) or len(seen.shape or ()) > 1:
        raise SystemExit(f"This file needs a flat Box or a Discrete observation, not {seen}")
    if not isinstance(actions, Discrete) or actions.start:
        raise SystemExit(f"This file needs Discrete actions that start at 0, not {actions}")
    return Masks(gym.wrappers.FlattenObservation(env))


def observe(obs: Any, info: Any, first: Tensor, valid: Tensor, state: Tensor) -> Rows:
    """A row that is still to be played."""
    return Rows(torch.tensor(obs).float(), torch.tensor(info["mask"]), first, valid, state)


@torch.no_grad()
def act(learner: Any, seed: int, config: Config) -> None:
    """An actor's process. For each set of weights that it is sent, it plays one rollout."""
    torch.set_num_threads(1)
    torch.manual_seed(seed + 1)
    envs: Any = gym.vector.SyncVectorEnv([lambda: make_env(config.env)] * config.num_envs)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    network = ActorCritic(envs.unwrapped.envs[0], config)
    first = torch.ones(config.num_envs, dtype=torch.bool)
    obs, info = envs.reset(seed=seed)
    row = observe(obs, info, first, first, torch.zeros(config.num_envs, network.state_size))
    while (weights := learner.recv()) is not None:
        vector_to_parameters(torch.from_numpy(weights), network.parameters())
        rows = []
        for _ in range(config.rollout_length):
            policy, _, state = network(row.at(None))
            action = policy.sample()
            obs, *outcome, info = envs.step(action[0].numpy())
            reward, terminated, truncated = map(torch.tensor, outcome)
            played = action[0], policy.log_prob(action)[0], reward.float(), terminated, truncated
            rows.append(Rows(*row[:5], *played))
            row = observe(obs, info, ~row.valid, ~(terminated | truncated), state)
        rows.append(Rows(*row[:5], *map(torch.zeros_like, played)))  # only to bootstrap from
        learner.send(([np.stack(field) for field in zip(*rows, strict=True)], envs.return_queue))
    envs.close()


def total(tensor: Tensor) -> Tensor:
    """Turn it into its sum over all learners."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


@torch.no_grad()
def vtrace(
    rows: Rows, log_rhos: Tensor, values: Tensor, next_values: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """IMPALA's eq. 1 -> the critic's targets, and the advantages. All are [T, B]."""
    rhos, traces = log_rhos.exp().clamp(max=config.rho_max), log_rhos.exp().clamp(max=1)
    rewards = config.reward_scale * rows.reward
    deltas = rewards + config.gamma * next_values * ~rows.terminated - values
    discounts = config.gamma * ~(rows.terminated | rows.truncated)  # either ending stops the sum
    ahead = values.new_zeros(len(values) + 1, values.shape[1])  # will be targets - values
    for t in reversed(range(len(values))):
        ahead[t] = rhos[t] * deltas[t] + discounts[t] * config.lam * traces[t] * ahead[t + 1]
    return values + ahead[:-1], rhos * (deltas + discounts * ahead[1:])


def loss(network: ActorCritic, target: ActorCritic, rollout: Rows, config: Config) -> Tensor:
    """This learner's part of the mean over the valid steps of all, from [T + 1, B] rows."""
    rows = rollout.at(slice(-1))  # the last row is there only for its value
    policy, values, _ = network(rollout)
    log_probs = policy.log_prob(rollout.action)[:-1]
    with torch.no_grad():
        target_log_probs = target(rollout)[0].log_prob(rollout.action)[:-1]
    log_rhos = target_log_probs - rows.log_prob
    targets, advantages = vtrace(rows, log_rhos, values[:-1], values[1:], config)

    # The ratio is to the target policy, unless that has all but dropped an action that was played.
    centres = torch.maximum(target_log_probs, rows.log_prob - np.log(config.target_ratio_max))
    ratios = (log_probs - centres).exp()
    clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.minimum(ratios * advantages, clipped * advantages)
    value_loss, entropy = (values[:-1] - targets).square(), policy.entropy()[:-1]
    losses: Tensor = policy_loss + config.value_coef * value_loss - config.entropy_coef * entropy
    return (losses * rows.valid).sum() / total(rows.valid.sum()).clamp(min=1)


def train(config: Config) -> ActorCritic:
    rank, learners = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if config.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", 0)))
    if learners > 1:
        dist.init_process_group("nccl" if config.device == "cuda" else "gloo")
    torch.manual_seed(config.seed)  # the same weights on every learner
    with make_env(config.env) as env:
        network = ActorCritic(env, config).to(config.device)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), eps=1e-5)

    actors, context = [], multiprocessing.get_context("spawn")
    for index in range(config.actors):
        seed = ((config.seed * learners + rank) * config.actors + index) * config.num_envs
        actor, its_end = context.Pipe()
        context.Process(target=act, args=(its_end, seed, config), daemon=True).start()
        its_end.close()  # so that `recv` raises if the actor dies
        actor.send(parameters_to_vector(network.parameters()).numpy(force=True))
        actors.append(actor)

    buffer: deque[Rows] = deque(maxlen=config.buffer_batches)  # newest first
    ages = np.linspace(0, config.buffer_batches - 1, config.epochs).round().astype(int)
    turns, steps, updates = itertools.cycle(actors), 0, 0
    while steps < config.steps:
        optimizer.param_groups[0]["lr"] = config.lr * (1 - steps / config.steps)
        # This rollout was played with the weights of this actor's last turn, and so it lags. The
        # actor now gets the latest ones, and plays on while the learner updates.
        fields, returns = (actor := next(turns)).recv()
        actor.send(parameters_to_vector(network.parameters()).numpy(force=True))
        buffer.appendleft(Rows(*(torch.tensor(x, device=config.device) for x in fields)))
        for age in ages[ages < len(buffer)]:  # a batch is trained on once at each of these
            optimizer.zero_grad()
            loss(network, target, buffer[age], config).backward()
            for parameter in network.parameters():
                total(parameter.grad)  # type: ignore[arg-type]
            nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            optimizer.step()
            if (updates := updates + 1) % config.target_every_updates == 0:
                target.load_state_dict(network.state_dict())
        before, steps = steps, steps + int(total(buffer[0].valid[:-1].sum()))
        if rank == 0 and returns and steps // 2000 > before // 2000:
            print(f"{steps:,} steps, return {np.mean(returns):.1f}", flush=True)
    for actor in actors:
        actor.recv()
        actor.send(None)
        actor.poll(None)  # until it has closed its envs, and hung up
    if learners > 1:
        dist.destroy_process_group()
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, default in asdict(Config()).items():
        kind: Any = dict(action="store_true") if default is False else dict(type=type(default))
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, help=" ", **kind)
    torch.set_num_threads(1)  # more only slow a small network down
    train(Config(**vars(parser.parse_args())))
