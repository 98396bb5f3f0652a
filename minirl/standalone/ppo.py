"""PPO (Schulman et al., 2017) in one file, with action masks, an LSTM and several learners.

    python ppo.py
    python ppo.py --env Taxi-v4 --recurrent
    torchrun --nproc-per-node 2 ppo.py

Experience is time-major rows, [T, B]. Gymnasium spends the step after an ending on the reset, so an
episode's final observation gets a row of its own, which is not `valid` and is in no loss. A step
then always leads to the next row, and one at a time limit bootstraps from it like any other.
"""

import argparse
import os
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal


@dataclass(frozen=True)
class Config:
    env: str = "CartPole-v1"
    steps: int = 100_000  # env steps, over all learners
    seed: int = 0
    device: str = "cuda" if torch.cuda.is_available() else "cpu"
    num_envs: int = 8  # of each learner
    rollout_length: int = 128
    epochs: int = 4
    minibatches: int = 4  # in each epoch, at most
    lr: float = 1e-3  # falls to zero
    gamma: float = 0.99
    lam: float = 0.95  # GAE's lambda
    clip: float = 0.2
    value_coef: float = 0.5
    entropy_coef: float = 0.01
    max_grad_norm: float = 0.5
    reward_scale: float = 0.1  # a critic learns values near 10 sooner than values near 100
    hidden_size: int = 64
    recurrent: bool = False
    sequence_length: int = 16  # rows that the LSTM's gradient flows through

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_zero = value == 0 and name not in ("seed", "lam", "entropy_coef")
            if type(value) in (int, float) and (value < 0 or is_zero):
                raise SystemExit(f"{name} cannot be {value}")
        if self.device not in ("cpu", "cuda") or max(self.gamma, self.lam) > 1:
            raise SystemExit("device must be cpu or cuda, and gamma and lam at most 1")
        if not self.recurrent and self.sequence_length != Config.sequence_length:
            raise SystemExit("sequence_length has no effect without --recurrent")
        if self.recurrent and self.rollout_length % self.sequence_length:
            raise SystemExit("sequence_length must divide rollout_length")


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
    def __init__(self, inputs: int, actions: Any, config: Config) -> None:
        super().__init__()
        is_box = isinstance(actions, Box)
        self.actor = Tower(inputs, actions.shape[0] if is_box else actions.n, 0.01, config)
        self.critic = Tower(inputs, 1, 1.0, config)
        self.log_std = nn.Parameter(torch.zeros(actions.shape)) if is_box else None
        self.state_size = 4 * config.hidden_size * config.recurrent  # h and c, of both

    def forward(self, rows: Rows) -> tuple[Distribution, Tensor, Tensor]:
        """-> the policy and the values, [T, B], and the state after the last row."""
        actor_state, critic_state = rows.state[0].tensor_split(2, dim=1)
        outputs, actor_state = self.actor(rows.obs, rows.first, actor_state)
        values, critic_state = self.critic(rows.obs, rows.first, critic_state)
        if self.log_std is None:
            logits = outputs.masked_fill(~rows.mask, torch.finfo(outputs.dtype).min)
            policy: Distribution = Categorical(logits=logits)
        else:
            policy = Independent(Normal(outputs, self.log_std.exp()), 1)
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
        mask = np.ones(getattr(self.action_space, "n", 1))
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
    if isinstance(actions, Box) and len(actions.shape) == 1:
        env = gym.wrappers.ClipAction(env)  # the action that is stored stays as it was sampled
    elif not isinstance(actions, Discrete) or actions.start:
        raise SystemExit(f"This file needs a flat Box or Discrete actions from 0, not {actions}")
    return Masks(gym.wrappers.FlattenObservation(env))


def observe(obs: Any, info: Any, first: Tensor, valid: Tensor, state: Tensor) -> Rows:
    """A row that is still to be played."""
    obs, mask = (torch.tensor(x, device=state.device) for x in (obs, info["mask"]))
    return Rows(obs.float(), mask, first, valid, state)


@torch.no_grad()
def collect(envs: Any, network: ActorCritic, row: Rows, config: Config) -> tuple[Rows, Rows]:
    """-> [T + 1, B] rows, and their last again. That one has only been observed so far."""
    rows = []
    for _ in range(config.rollout_length):
        policy, _, state = network(row.at(None))
        action = policy.sample()
        obs, *outcome, info = envs.step(action[0].cpu().numpy())
        reward, terminated, truncated = (torch.tensor(x, device=state.device) for x in outcome)
        played = action[0], policy.log_prob(action)[0], reward.float(), terminated, truncated
        rows.append(Rows(*row[:5], *played))
        row = observe(obs, info, ~row.valid, ~(terminated | truncated), state)
    rows.append(Rows(*row[:5], *map(torch.zeros_like, played)))
    return Rows(*map(torch.stack, zip(*rows, strict=True))), row


def total(tensor: Tensor) -> Tensor:
    """Turn it into its sum over all learners."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def mean(values: Tensor, valid: Tensor) -> Tensor:
    """This learner's part of the mean over the valid rows of all. Its `total` is that mean."""
    return (values * valid).sum() / total(valid.sum()).clamp(min=1)


def gae(rows: Rows, values: Tensor, next_values: Tensor, config: Config) -> Tensor:
    """Eqs. 11 and 12. Termination removes the bootstrap, and either ending stops the sum."""
    rewards = config.reward_scale * rows.reward
    deltas = rewards + config.gamma * next_values * ~rows.terminated - values
    decays = config.gamma * config.lam * ~(rows.terminated | rows.truncated)
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decays[t] * advantages[t + 1]
    return advantages


def loss(
    network: ActorCritic, rows: Rows, advantages: Tensor, returns: Tensor, config: Config
) -> Tensor:
    """Eq. 9, negated."""
    policy, values, _ = network(rows)
    ratios = (policy.log_prob(rows.action) - rows.log_prob).exp()
    clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.minimum(ratios * advantages, clipped * advantages)
    value_loss = (values - returns).square()
    losses = policy_loss + config.value_coef * value_loss - config.entropy_coef * policy.entropy()
    return mean(losses, rows.valid)


def update(network: ActorCritic, optimizer: Any, rollout: Rows, config: Config) -> None:
    rows = rollout.at(slice(-1))  # the last row is there only for its value
    with torch.no_grad():
        _, values, _ = network(rollout)
    advantages = gae(rows, values[:-1], values[1:], config)
    returns = values[:-1] + advantages
    advantages = advantages - total(mean(advantages, rows.valid))
    advantages = advantages / (total(mean(advantages.square(), rows.valid)).sqrt() + 1e-8)

    length = config.sequence_length if config.recurrent else 1  # rows that stay together
    sequences = rows.valid.numel() // length
    for _ in range(config.epochs):
        for chosen in torch.randperm(sequences).tensor_split(min(config.minibatches, sequences)):
            times = chosen // config.num_envs * length + torch.arange(length)[:, None]
            index = times, chosen % config.num_envs  # picks [length, len(chosen)] rows
            optimizer.zero_grad()
            loss(network, rows.at(index), advantages[index], returns[index], config).backward()
            for parameter in network.parameters():
                total(parameter.grad)  # type: ignore[arg-type]
            nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            optimizer.step()


def train(config: Config) -> ActorCritic:
    rank, learners = int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
    if config.device == "cuda":
        torch.cuda.set_device(int(os.getenv("LOCAL_RANK", 0)))
    if learners > 1:
        dist.init_process_group("nccl" if config.device == "cuda" else "gloo")
    envs: Any = gym.vector.SyncVectorEnv([lambda: make_env(config.env)] * config.num_envs)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    torch.manual_seed(config.seed)  # the same weights on every learner
    network = ActorCritic(envs.observation_space.shape[1], envs.single_action_space, config)
    optimizer = torch.optim.Adam(network.to(config.device).parameters(), eps=1e-5)
    seed = (config.seed * learners + rank) * config.num_envs  # its envs take those from here on
    torch.manual_seed(seed + 1)

    obs, info = envs.reset(seed=seed)
    first = torch.ones(config.num_envs, dtype=torch.bool, device=config.device)
    state = torch.zeros(config.num_envs, network.state_size, device=config.device)
    row, steps = observe(obs, info, first, first, state), 0
    while steps < config.steps:
        optimizer.param_groups[0]["lr"] = config.lr * (1 - steps / config.steps)
        rollout, row = collect(envs, network, row, config)
        update(network, optimizer, rollout, config)
        steps += int(total(rollout.valid[:-1].sum()))
        if rank == 0 and envs.return_queue:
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
