"""Observations: every part of every kind of space reaches the network, in its place.

A library may refuse a space at set-up, with a message. The case is then unsupported.
"""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from minirl.rules import faults
from minirl.testing import Unsupported
from minirl.testing.cases import APPO, DQN, EACH_FEATURE, MASKED, PLAIN, PPO, RECURRENT, only
from minirl.testing.checks import check
from minirl.testing.mdp import END, Mdp, cut, finish, go, in_a_dict

REWARDS = {"A": -0.9, "B": -0.3, "C": 0.3, "D": 0.9}
BITS = {"A": (0, 0), "B": (0, 1), "C": (1, 0), "D": (1, 1), END: (0, 0)}


def two_bits(space, encode):
    """Four states that pay differently. Telling them apart takes both bits of the observation."""
    return Mdp(
        {state: [finish(reward)] for state, reward in REWARDS.items()},
        starts=list(REWARDS),
        observation_space=space,
        observations={state: encode(*bits) for state, bits in BITS.items()},
    )


ONE_HOT = Mdp({state: [finish(reward)] for state, reward in REWARDS.items()}, list(REWARDS))


def require_told_apart(lab, probe, **settings):
    def learned(probe, **settings):
        agent = lab.train_unless_refused(probe, **{"effort": 0.75} | settings)
        return {f"V({state})": agent.value(state) for state in REWARDS}

    values = learned(probe, **settings)
    rewards = {f"V({state})": reward for state, reward in REWARDS.items()}
    if min(np.diff(sorted(values.values()))) < 0.1:  # two states have one value
        with lab.blaming(faults.PART_LOST, lambda: lab.expect(learned(ONE_HOT), rewards, 0.1)):
            lab.expect(values, rewards, 0.1)
    lab.expect(values, rewards, 0.1)
    lab.has_seen_learning = True  # a library that takes only this space could not take the control


def floats(*numbers):
    return np.array(numbers, np.float32)


UNIT = spaces.Box(0, 1, (1,), np.float32)

# The check `observes_NAME`: its space, two bits as an observation, and its quick cases.
SPACES = {
    "matrix": (
        spaces.Box(-1, 1, (2, 3), np.float64),
        lambda a, b: np.array([[0, a - 0.5, 0], [0, 0, b - 0.5]]),
        PPO,
    ),
    "discrete": (
        spaces.Discrete(4),
        lambda a, b: np.int64(2 * a + b),
        DQN,
    ),
    "shifted_discrete": (
        spaces.Discrete(4, start=-2),
        lambda a, b: np.int64(2 * a + b - 2),
        (),
    ),
    "multi_discrete": (
        spaces.MultiDiscrete([3, 4]),
        lambda a, b: np.array([1 + a, 2 + b]),
        (),
    ),
    "multi_discrete_grid": (
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        lambda a, b: np.array([[1, 2], [2 + a, b]]),
        (),
    ),
    "multi_binary": (
        spaces.MultiBinary(3),
        lambda a, b: np.array([a, 1, b], np.int8),
        (),
    ),
    "multi_binary_grid": (
        spaces.MultiBinary([2, 3]),
        lambda a, b: np.array([[0, a, 1], [1, 0, b]], np.int8),
        (),
    ),
    "dict": (  # its keys' order is neither the alphabet's nor, in the observations, the space's
        spaces.Dict([("z", UNIT), ("a", UNIT), ("m", spaces.Discrete(2))]),
        lambda a, b: {"m": np.int64(1), "a": floats(b), "z": floats(a)},
        PPO + DQN,
    ),
    "tuple": (
        spaces.Tuple([spaces.Discrete(2), UNIT]),
        lambda a, b: (np.int64(a), floats(b)),
        (),
    ),
    "nested": (
        spaces.Dict(outer=spaces.Dict(inner=UNIT), pair=spaces.Tuple([UNIT, spaces.Discrete(2)])),
        lambda a, b: {"outer": {"inner": floats(a)}, "pair": (floats(1), np.int64(b))},
        (),
    ),
}


def space_check(name, space, encode, quick):
    probe = two_bits(space, encode)

    def body(lab):
        if name.endswith("_grid"):
            lab.rule_out_accident(probe, plainer=two_bits(*SPACES[name.removesuffix("_grid")][:2]))
        require_told_apart(lab, probe)

    body.__name__ = f"observes_{name}"
    # Libraries keep buffers of their own for Dicts, and one more for each feature.
    cases = PLAIN + (only(MASKED + RECURRENT, "ppo") if name == "dict" else ())
    check(cases, quick=quick)(body)


for name, row in SPACES.items():
    space_check(name, *row)


# The same endings twice: plainly, and inside a Dict.
ENDINGS = Mdp(
    {"A": [cut("B")], "B": [cut("B", reward=1)], "C": [finish(-1, to="B")]}, starts=["A", "B", "C"]
)
ENDINGS_IN_A_DICT = replace(
    ENDINGS,
    observation_space=spaces.Dict(first=UNIT, second=UNIT),
    observations={s: {"first": floats(a), "second": floats(b)} for s, (a, b) in BITS.items()},
)


@check(PLAIN + only(MASKED, "ppo"))
def dict_endings(lab):
    lab.expect_values_or_blame(
        lab.train_unless_refused(ENDINGS_IN_A_DICT), ENDINGS, faults.DICT_PATH
    )


SOMETIMES_CUT = Mdp({"A": [go("X"), cut("X")], "X": [finish(1)]}, starts=["A", "X"])


@check(only(EACH_FEATURE, "ppo") + APPO)
def separate_encoders(lab):
    agent = lab.train(SOMETIMES_CUT, separate_encoders=True)
    lab.expect_values_or_blame(agent, SOMETIMES_CUT, faults.ENCODERS_MIXED)


SHAPE = (3, 36, 44)  # not square, and large enough for the Nature CNN


def picture(a, b):
    """[channels, height, width]: one bit lights the first channel's top, one the last's left."""
    image = np.zeros(SHAPE, np.uint8)
    image[0, :18, :], image[2, :, :22] = 255 * a, 255 * b
    return image


def channels_last(image):
    return np.ascontiguousarray(image.transpose(1, 2, 0))


CHANNELS_FIRST = two_bits(spaces.Box(0, 255, SHAPE, np.uint8), picture)
CHANNELS_LAST = two_bits(
    spaces.Box(0, 255, (*SHAPE[1:], SHAPE[0]), np.uint8),
    lambda a, b: channels_last(picture(a, b)),
)


@check(PLAIN)
def observes_image(lab):
    settings = {"lr": 0.001, "minibatch_size": 32, "num_envs": 4, "effort": 0.4}
    require_told_apart(lab, CHANNELS_LAST, **settings)


LAYOUTS = {"first": CHANNELS_FIRST, "last": CHANNELS_LAST}
ONE_UPDATE = {"epochs": 1, "gradient_steps": 1}


def first_layer_inputs(lab, layouts=LAYOUTS, **settings):
    """For each layout that the library takes, what the first convolution gets for state D."""
    refusals = []
    for layout, probe in layouts.items():
        try:
            agent = lab.train_unless_refused(probe, steps=64, **ONE_UPDATE, **settings)
        except Unsupported as refusal:
            refusals.append(refusal)
        else:
            yield layout, agent.numbers("first_layer_input", agent.history("D")[-1], shape=None)
    if len(refusals) == len(layouts):
        raise refusals[0]


def require_upright(lab, inputs):
    for layout, seen in inputs:
        expected = f"shape {SHAPE}, with each pixel in its place"
        observed = f"shape {seen.shape}, from an image with channels {layout}"
        lab.require(seen.shape == SHAPE, expected, observed, faults.SCRAMBLED)
        misplaced = np.sum((seen > seen.min()) != (picture(1, 1) > 0))
        only_moved = np.sum(seen > seen.min()) == np.count_nonzero(picture(1, 1))
        fault = faults.SCRAMBLED if only_moved else None
        lab.require(misplaced == 0, expected, f"{observed}; {misplaced} misplaced", fault)


@check(PLAIN, quick=PPO, contract=True)
def image_layout(lab):
    require_upright(lab, first_layer_inputs(lab))


def require_scaled_once(lab, inputs):
    for layout, seen in inputs:
        span = np.ptp(seen)
        observed = f"white is {span:.3g} above black, from an image with channels {layout}"
        fault = faults.UNSCALED if span > 100 else faults.SCALED_TWICE if 0 < span < 0.02 else None
        lab.require(0.99 < span < 2.01, "white 1 or 2 above black", observed, fault)


@check(PLAIN, quick=PPO, contract=True)
def image_scale(lab):
    require_scaled_once(lab, first_layer_inputs(lab))


@check(PPO + DQN, contract=True)
def image_left_raw(lab):
    for _, seen in first_layer_inputs(lab, raw_pixels=True):
        wrong = {faults.SCALED_ANYWAY: [{"white": 1}, {"white": 2}]}
        lab.expect({"white": np.ptp(seen)}, {"white": 255}, 0.01, wrong, final=True)


@check(PPO + DQN, contract=True)
def dict_image(lab):
    inputs = list(first_layer_inputs(lab, {k: in_a_dict(probe) for k, probe in LAYOUTS.items()}))
    require_upright(lab, inputs)
    require_scaled_once(lab, inputs)
