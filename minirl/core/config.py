"""The settings that every algorithm has, because the plumbing reads them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from minirl.core.other_names import TRAIN_ARGUMENTS, unknown_setting
from minirl.core.settings import Count, Fraction, Natural, Positive, Range, Rate, Settings

MAX_ENVS = 2**16  # in one process; each process's env seeds are a block of this size
MAX_EPISODE_STEPS = 200_000

Seconds = Annotated[float, Range(0, 1_000_000, above=True)]
Activation = Literal["tanh", "relu", "elu"]
ConvLayers = tuple[tuple[Count, Count, Count], ...]


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """An algorithm's config adds its paper's settings to these. Sizes are per learner.

    The comment beside a field is its help text on the command line.
    """

    num_envs: Count = 8  # copies of the env that step together
    env_workers: Natural = 0  # processes to spread the copies over; 0 keeps them in this one
    rollout_length: Count = 128  # rows that each copy adds in one iteration
    gamma: Fraction = 0.99  # discount

    lr: Rate = 3e-4  # Adam's learning rate
    adam_eps: Positive = 1e-5  # added to the denominator of Adam's step
    max_grad_norm: Positive | None = 0.5  # longer gradients are scaled down to this length
    average_steps: Count | None = None  # the saved policy averages the weights of about so many

    hidden_sizes: tuple[Count, ...] | None = None  # none: 64,64; 512 on images; () on own encoder
    conv_layers: ConvLayers | None = None  # channels,kernel,stride of each; none: by image size
    activation: Activation | None = None  # none: relu for images and Q-values, otherwise tanh
    recurrent: bool = False  # give the network a memory
    recurrent_cell: Literal["lstm", "gru"] = "lstm"  # the kind of memory
    recurrent_size: Count = 64  # its number of units
    channel_axis: Literal["first", "last"] | None = None  # of the env's images; none: the shorter

    normalize_observations: bool = False  # standardise inputs by their running mean and deviation
    normalize_rewards: bool = False  # divide by the typical size of the discounted return
    clip_rewards: bool | None = None  # learn from rewards cut to [-1, 1]; none: on Atari only

    log_every_steps: Count = 2_000  # period of the metrics
    info_keys: tuple[str, ...] = ()  # numbers in the env's info to log, such as is_success
    eval_every_steps: Count | None = None  # period of evaluations; 1: each iteration; none: never
    eval_episodes: Count = 10  # episodes in each of them
    eval_greedy: bool = True  # they take the best action, or else sample as training does
    eval_max_steps: Count = MAX_EPISODE_STEPS  # a longer episode is cut there, and reported as cut
    checkpoint_every_steps: Count = 100_000  # there is also one at the start and one at the end
    keep_checkpoints: Count | Literal["all"] | None = None  # the last N; none: only run.save()'s

    compile: bool = False  # make each update one graph: quicker, after a wait; needs a compiler
    threads: Annotated[int, Range(1, 1024)] | None = None  # none: 1; a share of the CPU for a CNN
    timeout_seconds: Seconds = 300.0  # so long without an env step or an update is a stall

    @classmethod
    def _explain_unknown(cls, name: str, names: list[str]) -> str:
        return unknown_setting(name, cls.__name__, names, TRAIN_ARGUMENTS, "minirl.train")

    def problems(self) -> Iterator[str]:
        yield from self.needs(self.recurrent, "recurrent", "recurrent_cell", "recurrent_size")
        evaluation = "eval_episodes", "eval_greedy", "eval_max_steps"
        yield from self.needs(self.eval_every_steps, "eval_every_steps", *evaluation)
        if not all(isinstance(key, str) for key in self.info_keys):
            yield f"info_keys must be names, not {self.info_keys}"
        if self.num_envs > MAX_ENVS:
            yield f"num_envs must be at most {MAX_ENVS}, not {self.num_envs}"
        if self.env_workers > self.num_envs:
            yield f"env_workers ({self.env_workers}) must be at most num_envs ({self.num_envs})"
