"""DQN in one file, with prioritized sequence replay, action masks, an LSTM and several learners.

It is Mnih et al. (2015) with double Q, a dueling head and n-step targets. With `--recurrent` it
replays sequences from a stored state, after a burn-in, as R2D2 does (Kapturowski et al., 2019).

    python dqn.py
    python dqn.py --env Taxi-v4 --recurrent
    torchrun --nproc-per-node 2 dqn.py

Experience is time-major rows, [T, B]. Gymnasium spends the step after an ending on the reset, so an
episode's final observation gets a row of its own, which is not `valid` and is in no loss. A step
then always leads to the next row, and one at a time limit bootstraps from it like any other.
"""

import argparse
import copy
import os
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    env: str = "CartPole-v1"
    steps: int = 80_000  # env steps, over all learners
    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    num_envs: int = 8  # of each learner, which makes one update each time that they step
    learning_starts: int = 1_000  # env steps
    target_every_updates: int = 125
    minibatch_size: int = 64  # sequences
    lr: float = 1e-3  # falls to zero
    gamma: float = 0.99
    n_step: int = 3
    epsilon: float = 0.02  # is reached, from 1, after `exploration_steps`
    exploration_steps: int = 20_000
    max_grad_norm: float = 10.0
    capacity: int = 50_000  # rows in each learner's buffer
    alpha: float = 0.6  # the exponent on priorities
    beta: float = 0.4  # the exponent on importance weights; rises to 1
    priority_mix: float = 0.9  # this much of a sequence's largest error, and the rest of its mean
    hidden_size: int = 64
    recurrent: bool = False
    sequence_length: int = 10  # rows that are trained on, if it is recurrent
    burn_in: int = 4  # rows before them that only warm up the memory

    def __post_init__(self) -> None:
        may_be_zero = "seed", "learning_starts", "epsilon", "alpha", "beta", "burn_in"
        for name, value in asdict(self).items():
            is_zero = value == 0 and name not in may_be_zero
            if type(value) in (int, float) and (value < 0 or is_zero):
                raise SystemExit(f"{name} cannot be {value}")
        if self.device not in ("cpu", "cuda") or max(self.gamma, self.priority_mix) > 1:
            raise SystemExit("device must be cpu or cuda, and gamma and priority_mix at most 1")
        for name in "sequence_length", "burn_in", "priority_mix":
            if not self.recurrent and getattr(self, name) != getattr(Config, name):
                raise SystemExit(f"{name} has no effect without --recurrent")

    @property
    def trained(self) -> slice:
        """Of a replayed window, which has `n_step` more rows. A transition is a sequence of one."""
        start, length = (self.burn_in, self.sequence_length) if self.recurrent else (0, 1)
        return slice(start, start + length)


class Rows(NamedTuple):
    """Each is [T, B, ...], or [B, ...] for one row."""

    obs: Tensor
    mask: Tensor  # the legal actions
    first: Tensor  # of an episode
    valid: Tensor  # false for an episode's final observation
    state: Tensor  # the memory before this row; empty without one
    action: Tensor = torch.zeros(0)  # these four are known once the row has been played
    reward: Tensor = torch.zeros(0)
    terminated: Tensor = torch.zeros(0)  # nothing follows, so the future is worth zero
    truncated: Tensor = torch.zeros(0)  # a time limit, after which the future still has a value

    def at(self, index: Any) -> "Rows":
        return Rows(*(field[index] for field in self))


class QNetwork(nn.Module):
    def __init__(self, inputs: int, actions: int, config: Config) -> None:
        super().__init__()
        size = config.hidden_size
        layers = nn.Linear(inputs + actions, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU()
        self.mlp = nn.Sequential(*layers)
        self.lstm = nn.LSTMCell(size, size) if config.recurrent else None
        self.head = nn.Linear(size, 1 + actions)
        self.state_size = 2 * size * config.recurrent  # h and c

    def forward(self, rows: Rows, state: Tensor) -> tuple[Tensor, Tensor]:
        """-> Q-values [T, B, actions], and the state after the last row."""
        features = self.mlp(torch.cat([rows.obs, ~rows.mask], dim=-1))  # values depend on the mask
        if self.lstm is not None:
            remembered = []
            for row, is_first in zip(features, rows.first, strict=True):
                # Cleared before a first row, so that a final one still has its episode's memory.
                h, c = self.lstm(row, state.masked_fill(is_first[:, None], 0).chunk(2, dim=1))
                state = torch.cat([h, c], dim=1)
                remembered.append(h)
            features = torch.stack(remembered)
        value, advantages = self.head(features).tensor_split([1], dim=-1)
        mean = (advantages * rows.mask).sum(-1, keepdim=True) / rows.mask.sum(-1, keepdim=True)
        return value + advantages - mean, state


class Replay:
    """A ring of rows. It samples *windows* on one column, which may run across episodes' ends."""

    def __init__(self, config: Config) -> None:
        self.config, self.size = config, config.capacity // config.num_envs
        self.window = torch.arange(config.trained.stop + config.n_step, device=config.device)
        if not (least := 2 * len(self.window) * config.num_envs) <= config.capacity <= 2**24:
            raise SystemExit(f"capacity must be from {least} to 2**24")
        # Of the window that starts at each row: its priority ** alpha, or 0 if there is none.
        self.weights = torch.zeros(self.size, config.num_envs, device=config.device)
        self.time, self.max_weight = 0, 1.0

    def add(self, row: Rows) -> None:
        if self.time == 0:
            self.rows = Rows(*(field.new_zeros(self.size, *field.shape) for field in row))
        for stored, field in zip(self.rows, row, strict=True):
            stored[self.time % self.size] = field
        self.weights[self.time % self.size] = 0  # the oldest window has lost its first row
        self.time += 1
        start, trained = self.time - len(self.window), self.window[self.config.trained]
        if start >= 0 and start % max(1, len(trained) // 2) == 0:  # neighbours overlap by half
            has_steps = self.rows.valid[(start + trained) % self.size].any(0)
            self.weights[start % self.size] = has_steps * self.max_weight

    def sample(self) -> tuple[Tensor, Rows, Tensor]:
        """-> the windows' places in `weights`, their rows, and the chances that they had."""
        chances = self.weights.flatten() / self.weights.sum()  # millions would need a sum tree
        places = torch.multinomial(chances, self.config.minibatch_size, replacement=True)
        times = (places // self.config.num_envs + self.window[:, None]) % self.size
        return places, self.rows.at((times, places % self.config.num_envs)), chances[places]

    def prioritize(self, places: Tensor, errors: Tensor, valid: Tensor) -> None:
        """From the TD errors [length, N]. Their mean alone would hide a single large one."""
        sizes, mix = errors.detach().abs() * valid, self.config.priority_mix
        priorities = mix * sizes.amax(0) + (1 - mix) * sizes.sum(0) / valid.sum(0)
        weights = priorities.clamp(min=1e-6) ** self.config.alpha
        self.weights.view(-1)[places] = weights
        self.max_weight = max(self.max_weight, float(weights.max()))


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


def observe(obs: Any, info: Any, before: Rows, state: Tensor) -> Rows:
    """The row after `before`, which is still to be played."""
    obs, mask = (torch.tensor(x, device=state.device) for x in (obs, info["mask"]))
    return Rows(obs.float(), mask, ~before.valid, ~(before.terminated | before.truncated), state)


def best_legal(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, -torch.inf).argmax(-1, keepdim=True)


def reduce(tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    """Turn it into its sum, or its maximum, over all learners."""
    if dist.is_initialized():
        dist.all_reduce(tensor, operation)
    return tensor


def n_step_targets(rows: Rows, next_values: Tensor, config: Config) -> Tensor:
    """n rewards and then a value, or fewer where the episode ends first. All are [T, B]."""
    targets = one_step = rows.reward + config.gamma * next_values * ~rows.terminated
    ended = rows.terminated | rows.truncated
    for _ in range(config.n_step - 1):  # k steps are one reward, and then the next row's k - 1
        longer = rows.reward[: len(targets) - 1] + config.gamma * targets[1:]
        targets = torch.where(ended[: len(longer)], one_step[: len(longer)], longer)
    return targets  # [T - n + 1, B]


def loss(
    network: QNetwork, target: QNetwork, window: Rows, weights: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """-> this learner's part of the mean over the valid rows of all, and the TD errors."""
    burn_in, state = config.trained.start, window.state[0]
    rows, valid = window.at(slice(burn_in, None)), window.valid[config.trained]
    with torch.no_grad():
        target_q = target(window, state)[0][burn_in:]
        if burn_in:  # the stored state came from older weights
            _, state = network(window.at(slice(burn_in)), state)
    q_values, _ = network(rows, state)
    values = target_q.gather(-1, best_legal(q_values, rows.mask)).squeeze(-1)  # double Q
    targets = n_step_targets(rows.at(slice(-1)), values[1:], config)
    errors = targets - q_values.gather(-1, rows.action[..., None]).squeeze(-1)[: len(targets)]
    return (weights * 0.5 * errors.square() * valid).sum() / reduce(valid.sum()), errors


def train(config: Config) -> QNetwork:
    rank, learners = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if config.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", 0)))
    if learners > 1:
        dist.init_process_group("nccl" if config.device == "cuda" else "gloo")
    envs: Any = gym.vector.SyncVectorEnv([lambda: make_env(config.env)] * config.num_envs)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    torch.manual_seed(config.seed)  # the same weights on every learner
    network = QNetwork(envs.observation_space.shape[1], envs.single_action_space.n, config)
    optimizer = torch.optim.Adam(network.to(config.device).parameters(), eps=1e-5)
    target, replay = copy.deepcopy(network), Replay(config)
    seed = (config.seed * learners + rank) * config.num_envs  # its envs take those from here on
    torch.manual_seed(seed + 1)

    obs, info = envs.reset(seed=seed)
    no = torch.zeros(config.num_envs, dtype=torch.bool, device=config.device)
    row = Rows(*[no] * len(Rows._fields))  # as if episodes had just ended
    state = torch.zeros(config.num_envs, network.state_size, device=config.device)
    steps = updates = 0
    while steps < config.steps:
        row = observe(obs, info, row, state)
        with torch.no_grad():
            (q_values,), state = network(row.at(None), state)
        epsilon = np.interp(steps, [0, config.exploration_steps], [1, config.epsilon])
        explores = torch.rand_like(q_values[:, :1]) < epsilon
        action = best_legal(torch.where(explores, torch.rand_like(q_values), q_values), row.mask)
        obs, *outcome, info = envs.step(action[:, 0].cpu().numpy())
        reward, terminated, truncated = (torch.tensor(x, device=config.device) for x in outcome)
        replay.add(row := Rows(*row[:5], action[:, 0], reward.float(), terminated, truncated))
        steps += int(reduce(row.valid.sum()))
        if steps < config.learning_starts or replay.time <= len(replay.window):
            continue

        places, window, chances = replay.sample()
        weights = chances ** -np.interp(steps, [0, config.steps], [config.beta, 1])
        weights /= reduce(weights.max(), dist.ReduceOp.MAX)
        mean_loss, errors = loss(network, target, window, weights, config)
        optimizer.param_groups[0]["lr"] = config.lr * max(0, 1 - steps / config.steps)
        optimizer.zero_grad()
        mean_loss.backward()
        for parameter in network.parameters():
            reduce(parameter.grad)  # type: ignore[arg-type]
        nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
        optimizer.step()
        replay.prioritize(places, errors, window.valid[config.trained])
        if (updates := updates + 1) % config.target_every_updates == 0:
            target.load_state_dict(network.state_dict())
        if rank == 0 and envs.return_queue and updates % 250 == 0:
            print(f"{steps:,} steps, return {np.mean(envs.return_queue):.1f}", flush=True)
    envs.close()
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
