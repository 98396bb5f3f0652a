"""What the recorder tells the audit. This is all that the two sides share.

A *row* is one observation as a network saw it, and is known by a hash of its numbers. A *layer* and
a *parameter* are known by a number: a layer has its weight's. A *moment* is one row's passage
through a recurrent layer. No two processes hand out the same number.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

VARIABLE = "MINIRL_AUDIT"  # of the environment: it holds the `Orders`, as JSON
# Files in the scratch folder, by which all processes are told something
ONLY_WEIGHTS_FILE = "only-weights"  # the losses have been read
TRAINING_FILE = "training"  # there has been an update
WHOLE_EPISODES_FILE = "whole-episodes"  # episodes are to last until the env's real time limit
BOX_FILE = "box-"  # followed by the width of an env's Box of actions
TIME_LIMIT = 15  # steps in a scripted episode
TERMINAL = 0  # the look after every termination, where observations recur
EXITS = {"numpy", "item", "tolist", "array"}  # operations by which numbers leave torch
HIDDEN = -1e3  # a logit below this is a masked one

Kind = tuple[frozenset[int], str]  # of an output: its layers and its path


class Orders(NamedTuple):
    address: str  # where the audit listens
    scratch: str  # the only folder that the script really writes to
    seed: int
    env: str | None  # the class or factory to take over, in place of `gym.make`
    guard: str  # of the user's files
    read_only: list[str]  # folders that the copy only links to
    plays: bool  # whether each real env plays a reset and a step, to show its form
    terminates: bool  # whether scripted episodes may


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Started(NamedTuple):
    """A Python process has loaded the recorder."""


class Actions(NamedTuple):
    """An env's action space."""

    sizes: tuple[
        int, ...
    ]  # of each discrete choice; 0 if unknown; empty for a Box or a MultiBinary
    low: Array  # [dimensions]; for discrete choices, the number of the first action
    high: Array


class Step(NamedTuple):
    """The scripted env showed an observation, after a step or a reset."""

    env: int
    subsample: Array  # [columns]
    legal: Array | None = None  # [actions], if the env has masks
    action: Array | None = None  # [dimensions], as the env received it; None at a reset
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class Seeded(NamedTuple):
    """A reset was given a seed."""

    env: int
    seed: int
    site: Site | None = None


class Rewards(NamedTuple):
    """After the env's latest step, these variables of the script differed from its reward."""

    env: int
    variables: dict[str, float]


class LayerInput(NamedTuple):
    """A network's first layer was given rows that it had not seen before."""

    shape: tuple[int, ...]  # of one whole row
    rows: Array  # [N]
    subsamples: Array  # [N, columns]


class Recurrence(NamedTuple):
    """A recurrent layer read B sequences. Each part of a state, such as h or c, has a hash."""

    layer: int
    version: int  # a checksum of its weights
    first: int  # the moment of row [0, 0]; the others follow it in the order of the array
    rows: Array  # [T, B]
    below: Array  # [T, B], their moments in an earlier recurrent layer, or 0
    lengths: Array  # [B]
    before: Array  # [parts, B]; 0 for zeros
    after: Array  # [parts, B]
    has_graph: bool  # whether its results carry a gradient
    attached: bool  # whether the state before did
    site: Site


class Output(NamedTuple):
    """A head's answer, or a later stage of it, such as Q-values or logits."""

    number: int
    stage: str  # head, part, sum, activation, logits, mean, std, parameter or draw
    path: str  # the operations since the heads, which copies of a network have in common
    layers: frozenset[int]  # those heads
    parents: tuple[int, ...]  # the outputs that it was made from
    rows: Array  # [N]; 0 for padding that was added inside the network
    moments: Array  # [N]; 0 without a memory
    values: Array  # [N, width]
    version: int  # a checksum of the head's weights
    real: bool  # whether these are the network's own numbers, and not the puppet's
    site: Site
    # Of a critic that reads an action
    action: Array | None = None  # [N, dimensions]
    slope: Array | None = None  # of the value by the action, if that has a gradient
    source: int = 0  # the policy's output that the action was made from; 0 for a stored one


class Derivative(NamedTuple):
    """A loss's derivatives at one output."""

    output: int
    gradient: Array  # [N, width]
    perturbations: Array  # [2, N, width], random directions; a policy has none
    curvatures: Array  # [2, N, width], how the gradient changes along each; NaN if torch cannot say
    coupled: bool  # whether this gradient changes with the answers of another head


class Backward(NamedTuple):
    derivatives: list[Derivative]
    carried: dict[int, bool]  # for each parameter that it reaches: was a gradient already there?
    bare: dict[int, tuple[Array, Array]]  # the value and gradient of those that are in no layer
    unmasked: dict[int, Array]  # the gradient at logits that are also used with a mask, by output
    samples: dict[int, Array]  # a few elements of each head's own gradient
    site: Site


class Applied(NamedTuple):
    """An optimizer was handed these gradients."""

    norms: dict[int, float]  # by parameter
    largest: float  # of all their elements
    samples: dict[int, Array]  # as in `Backward`
    rank: int | None  # of this process, if it is one of several in torch.distributed
    site: Site


class Clipping(NamedTuple):
    """The script called `clip_grad_norm_`."""

    parameters: frozenset[int]
    limit: float
    site: Site
    scaled: bool | None = False  # by a GradScaler; None if the script may have undone that itself


class Weights(NamedTuple):
    """One number for each parameter, linear in it, so that a Polyak average stays one."""

    sketches: dict[int, float]


class Parameter(NamedTuple):
    number: int
    name: str
    trainable: bool
    feeds: frozenset[int]  # the layers that it comes before, its own included; none if it is bare
    site: Site  # of its first use
    device: str = "cpu"
    address: int = 0  # of its numbers in memory


class Operation(NamedTuple):
    """A line of the script applied one to numbers that come from the heads' answers."""

    number: int  # in the order in which they first ran
    in_loss: bool  # whether its result reached a loss, and did not merely leave torch
    name: str
    sources: frozenset[Kind]
    has_gradient: bool
    after_sum: bool  # whether something had been added to those answers already
    site: Site
    entry: Site | None  # where an operand that comes from no answer entered torch


class Remark(NamedTuple):
    """Something that the recorder met. The judges know what each topic means."""

    topic: str
    text: str
    site: Site | None = None
    fix: str = ""
