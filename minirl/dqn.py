"""Deep Q-learning, with prioritized replay of transitions or of sequences.

Mnih et al. (2015), "Human-level control through deep reinforcement learning", with double
Q-learning (van Hasselt et al., 2016), the dueling head (Wang et al., 2016), prioritized replay
(Schaul et al., 2016) and n-step targets. With `recurrent`, it trains as R2D2 does (Kapturowski et
al., 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning").

Deviations:
- A truncated episode is bootstrapped from its final observation; only termination counts as zero.
- Adam, and no separate actors: all envs explore with the same epsilon.
- The error is squared by default, as in R2D2. Mnih et al. cut it at 1, which suits clipped rewards
  and values near 1. Where values reach 100, it lets a rare failure count as a trifle.
- The loss is a mean over rows, where R2D2 sums over time.
- Sequences run across episode ends, and reach `n_step` rows further than they are trained, so the
  last rows of a sequence get full n-step targets too.

The buffer gives *windows* of [burn_in + length + n_step, B] rows, whose middle part is trained. A
transition is a sequence of length 1, with no burn-in. `minirl.core.batch` describes the rows.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from minirl.core.batch import Batch, Inputs, check_shapes
from minirl.core.config import Config
from minirl.core.distributions import Categorical, Distribution
from minirl.core.encoders import Encoder, initialize
from minirl.core.networks import Architecture, Network
from minirl.core.schedules import Linear
from minirl.core.settings import Count, Fraction, Natural, Positive, Probability, Rate, Share
from minirl.core.spaces import Spec
from minirl.core.transfers import send
from minirl.errors import SettingsError
from minirl.masking import masked_argmax, masked_mean
from minirl.replay import Replay, Sample, importance_weights
from minirl.runner.run import Run

RESCALING_EPSILON = 1e-3


@dataclass(frozen=True, kw_only=True)
class DQN(Config):
    """Deep Q-learning: off-policy, from a replay buffer, for Discrete actions."""

    num_envs: Count = 8  # copies of the env that step together
    rollout_length: Count = 4  # rows that each copy adds between two rounds of updates
    steps_per_update: Positive = 8.0  # env steps that a learner takes for each gradient step
    learning_starts: Natural = 1_000  # env steps of random play before the first update
    minibatch_size: Count = 64  # transitions or sequences in one update
    lr: Rate = Linear(1e-3, 0.0)  # Adam's learning rate
    max_grad_norm: Positive | None = 10.0  # longer gradients are scaled down to this length
    gamma: Fraction = 0.99  # discount
    epsilon: Probability = Linear(1.0, 0.02, steps=20_000)  # chance of a random legal action
    n_step: Count = 3  # rewards in a target, before the bootstrap
    double_q: bool = True  # the online network picks the bootstrap's action
    dueling: bool = True  # Q = value + advantage
    loss: Literal["huber", "squared"] = "squared"  # of the TD error; huber cuts it at 1
    value_rescaling: bool = False  # learn a squashed Q, for rewards of any size
    target_every_steps: Count = 1_000  # env steps between two updates of the target network
    target_tau: Share = 1.0  # how far each of them goes: 1 copies, less is Polyak averaging

    capacity: Count = 100_000  # rows in each learner's replay buffer
    prioritized: bool = True  # sample by the size of the last TD error, or else uniformly
    alpha: Fraction = 0.6  # the exponent on priorities
    beta: Probability = Linear(0.4, 1.0)  # the exponent on importance weights
    save_replay: bool = False  # checkpoints include the buffer

    sequence_length: Count = 20  # rows of a sequence that are trained on
    sequence_overlap: Natural | None = None  # of them, shared with the next sequence; none: half
    burn_in: Natural = 0  # rows before them that only warm up the memory
    stored_state: bool = True  # a sequence starts from the actor's state, or else from zeros
    priority_mix: Fraction = 0.9  # a sequence's priority: this much max error, the rest mean (eta)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        sequence_settings = "sequence_length", "sequence_overlap", "burn_in", "stored_state"
        yield from self.needs(self.recurrent, "recurrent", *sequence_settings, "priority_mix")
        yield from self.needs(self.prioritized, "prioritized", "alpha", "beta", "priority_mix")
        if (self.sequence_overlap or 0) >= self.sequence_length:
            yield "sequence_overlap must be less than sequence_length"

    @property
    def length(self) -> int:
        """Rows of a window that are trained on."""
        return self.sequence_length if self.recurrent else 1


# Q-values, and acting on them


def dueling(outputs: Tensor, mask: Tensor | None) -> Tensor:
    """Wang et al.'s eq. 9: a value and the advantages, [..., 1 + actions] -> [..., actions].

    Illegal advantages are never trained, so the mean skips them.
    """
    value, advantages = torch.split(outputs, [1, outputs.shape[-1] - 1], dim=-1)
    return value + advantages - masked_mean(advantages, mask).unsqueeze(-1)


class EpsilonGreedy(Categorical):
    """The best legal action, or with probability epsilon any legal one."""

    def __init__(self, q_values: Tensor, mask: Tensor | None, epsilon: float) -> None:
        self.q_values, self.mask, self.epsilon = q_values, mask, epsilon
        self.greedy = masked_argmax(q_values, mask)

    def sample(self) -> Tensor:
        any_legal = masked_argmax(torch.rand_like(self.q_values), self.mask)
        explores = torch.rand_like(self.greedy, dtype=torch.float32) < self.epsilon
        return torch.where(explores, any_legal, self.greedy)

    def mode(self) -> Tensor:
        return self.greedy

    @cached_property
    def log_probs(self) -> Tensor:  # type: ignore[override]
        legal = torch.ones_like(self.q_values) if self.mask is None else self.mask.float()
        probs = legal * (self.epsilon / legal.sum(-1, keepdim=True))
        greedy_share = torch.full_like(probs, 1 - self.epsilon)
        return probs.scatter_add(-1, self.greedy.unsqueeze(-1), greedy_share).log()


class QNetwork(Network):
    kind, default_activation = "q", "relu"
    bootstraps_with_mask, needs_log_probs = True, False

    def __init__(self, spec: Spec, architecture: Architecture, encoder: Encoder | None) -> None:
        if not isinstance(spec.action_space, Discrete):
            raise SettingsError(
                f"DQN takes a maximum over the actions, so it needs a Discrete action space, not "
                f"{spec.action_space}. Use PPO or APPO for continuous or MultiDiscrete actions"
            )
        super().__init__(spec, architecture, encoder)
        outputs = spec.action_sizes[0] + architecture.dueling
        self.head = initialize(nn.Linear(self.torso.size, outputs), gain=0.1)
        self.epsilon = 0.0  # how often `advance` explores

    def forward(self, inputs: Inputs, state: Tensor) -> Tensor:
        """-> Q-values [T, B, actions]. Those of illegal actions mean nothing."""
        features = self.torso.forward(self.read(inputs), inputs.first, state)
        outputs = self.head.forward(features).view(*inputs.first.shape, -1)
        return dueling(outputs, inputs.mask) if self.architecture.dueling else outputs

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Distribution, Tensor]:
        leaves, mask = self.read(inputs), inputs.last_mask
        features, state = self.torso.advance(leaves, inputs.first, state)
        outputs = self.head.forward(features)
        q_values = dueling(outputs, mask) if self.architecture.dueling else outputs
        return EpsilonGreedy(q_values, mask, self.epsilon), state


def unroll(network: QNetwork, rows: Inputs, state: Tensor, burn_in: int) -> Callable[[Any], Tensor]:
    """-> a function from an index into the rows after the burn-in, to their Q-values."""
    if not network.state_size:  # no row depends on another, so only those asked for are computed
        return lambda index: network.forward(rows[index], state)
    if burn_in:
        with torch.no_grad():
            _, state = network.advance(rows[:burn_in], state)
    q_values = network.forward(rows[burn_in:], state)
    return lambda index: q_values[index]


# The parts of a target


def n_step_returns(
    rewards: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, n: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each step: the discounted sum of n rewards from there on, the discount of the value that
    follows them, and their count. That is less than n where the episode or the tensor ends first.

    All tensors are [T] or [T, B].
    """
    returns, counts = rewards, torch.ones_like(rewards, dtype=torch.long)
    discounts = one_step = torch.full_like(rewards, gamma).masked_fill(terminated.bool(), 0)
    stops = torch.logical_or(terminated, truncated)
    stops[-1] = True
    for _ in range(n - 1):  # k steps are one step, and then the next row's k - 1
        returns = torch.where(stops, rewards, rewards + gamma * returns.roll(-1, 0))
        discounts = torch.where(stops, one_step, gamma * discounts.roll(-1, 0))
        counts = torch.where(stops, 1, 1 + counts.roll(-1, 0))
    return returns, discounts, counts


def n_step_targets(
    rewards: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    n: int,
) -> Tensor:
    """Up to n discounted rewards, then the value that follows them. All are [T] or [T, B].

    `next_values[t]` is the value of the state that step t led to, in the same episode. Fewer than
    n rewards are used where the episode or the tensor ends first.
    """
    check_shapes(rewards, next_values, terminated, truncated)
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    rewards = rewards.to(torch.result_type(rewards, gamma))
    returns, discounts, counts = n_step_returns(rewards, terminated, truncated, gamma, n)
    last = torch.ones_like(counts).cumsum(0) + counts - 2  # the last step in each sum
    return returns + torch.where(discounts > 0, discounts * next_values.gather(0, last), 0)


def bootstrap_values(choosing_q: Tensor, target_q: Tensor, mask: Tensor | None) -> Tensor:
    """The target network's value of the *legal* action that `choosing_q` rates highest."""
    return target_q.gather(-1, masked_argmax(choosing_q, mask).unsqueeze(-1)).squeeze(-1)


def rescale(x: Tensor) -> Tensor:
    """R2D2's h, which grows like a square root."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + RESCALING_EPSILON * x


def unrescale(y: Tensor) -> Tensor:
    """The inverse of h, in a form that does not cancel in float32."""
    a = y.abs() + 1 + RESCALING_EPSILON
    return y.sign() * ((2 * a / (1 + (1 + 4 * RESCALING_EPSILON * a).sqrt())).square() - 1)


# The buffer and the target network


def build_replay(config: DQN, run: Run) -> Replay:
    overlap = config.length // 2 if config.sequence_overlap is None else config.sequence_overlap
    replay = Replay(
        run.row_dtype,
        run.columns,
        capacity=config.capacity,
        n_step=config.n_step,
        length=config.length,
        stride=config.length - overlap,
        burn_in=config.burn_in,
        alpha=config.alpha if config.prioritized else 0.0,
        frame_stack=run.spec.atari["frame_stack"] if run.spec.atari else 1,
        buffers=run.learners.local_size,
    )
    run.require_rows(config.minibatch_size * (config.burn_in + config.length + config.n_step))
    return run.keep_replay(replay, save=config.save_replay)


def priorities(errors: Tensor, valid: Tensor, mix: float) -> Tensor:
    """[length, B] -> [B]. The mean alone would hide one large error in a long sequence."""
    sizes = torch.where(valid, errors.detach().abs(), 0)
    if len(sizes) == 1:
        return sizes[0]
    return mix * sizes.amax(0) + (1 - mix) * sizes.sum(0) / valid.sum(0).clamp(min=1)


@torch.no_grad()
def update_target(target: Network, online: Network, tau: float = 1.0) -> None:
    """target <- (1 - tau) * target + tau * online. Running statistics are simply copied."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)
    for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
        statistic.copy_(latest)


# The loss, the step and the loop


def loss(
    network: QNetwork, target: QNetwork, window: Batch, state: Tensor, weights: Tensor, config: DQN
) -> dict[str, Tensor]:
    """The loss of each trained row, and its TD error: [length, B]. `weights` are [B]."""
    rows, trained = window[config.burn_in :] if config.burn_in else window, slice(config.length)
    q_values = unroll(network, window.inputs, state, config.burn_in)
    with torch.no_grad():
        ends = rows.terminated, rows.truncated
        returns, discounts, counts = n_step_returns(rows.reward, *ends, config.gamma, config.n_step)
        times, columns = (torch.arange(n, device=state.device) for n in (config.length, len(state)))
        ahead = times[:, None] + counts[trained], columns  # the rows that are bootstrapped from
        target_q = unroll(target, window.inputs, state, config.burn_in)(ahead)
        choosing_q = q_values(ahead) if config.double_q else target_q
        values = bootstrap_values(choosing_q, target_q, rows.mask_at(ahead))
        values = unrescale(values) if config.value_rescaling else values
        targets = returns[trained] + discounts[trained] * values
        targets = rescale(targets) if config.value_rescaling else targets

    errors = targets - q_values(trained).gather(-1, rows.action[trained, :, None]).squeeze(-1)
    if config.loss == "huber":
        penalties = nn.functional.huber_loss(errors, torch.zeros_like(errors), "none")
    else:
        penalties = 0.5 * errors.square()
    return dict(loss=weights * penalties, td_error=errors.detach().abs(), td_bias=errors)


class Learner:
    def __init__(self, config: DQN, run: Run) -> None:
        self.config, self.run = config, run
        self.network = run.build(QNetwork, dueling=config.dueling)
        self.optimizer = run.build_optimizer()
        self.target = run.keep("target", copy.deepcopy(self.network).to(run.device))

    def update(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """One gradient step. Returns the TD errors, and which of them are valid: [length, B]."""
        config, run = self.config, self.run
        window, state = run.batch(sample.rows), send(sample.state, run.device)
        if not config.stored_state:
            state = torch.zeros_like(state)
        if config.prioritized:
            weights = importance_weights(sample.probabilities, run.now(config.beta), run.learners)
        else:
            weights = torch.ones(len(state), device=run.device)
        arguments = self.network, self.target, window, state, weights, config
        valid = window.valid[config.burn_in : -config.n_step]
        _, by_row = self.optimizer.minimize(loss, arguments, valid)
        return by_row["td_bias"], valid


def learn(config: DQN, run: Run) -> None:
    """Algorithm 1 of Mnih et al."""
    learner, replay = Learner(config, run), build_replay(config, run)
    # A run that is resumed without its buffer warms up again.
    learning_starts = config.learning_starts + (0 if replay.ready else run.steps)
    every, period = config.steps_per_update * run.learners.size, config.target_every_steps
    for _ in run.iterations():
        playing_at_random = run.steps < config.learning_starts
        learner.network.epsilon = 1.0 if playing_at_random else run.now(config.epsilon)
        run.log(epsilon=learner.network.epsilon)
        first_update = int(max(run.steps, learning_starts) / every)
        replay.add(run.collect()[:-1])  # the last row comes again in the next rollout
        if not run.learners.all(replay.ready):
            continue
        for update in range(first_update, int(run.steps / every)):
            sample = replay.sample(config.minibatch_size, run.rng)
            errors, valid = learner.update(sample)
            if config.prioritized:
                new_priorities = priorities(errors, valid, config.priority_mix)
                replay.update_priorities(sample.keys, new_priorities.cpu().numpy())
            if (update + 1) * every // period > update * every // period:  # a period has ended
                update_target(learner.target, learner.network, config.target_tau)


if __name__ == "__main__":  # a copy of this file takes the flags of `minirl train`
    from minirl.cli import train_file

    train_file(__file__)
