"""Observations: every part of every kind of space reaches the network, in its place.

A library may refuse a space at set-up, with a message. The case is then unsupported.
"""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from minirl.testing import Unsupported
from minirl.testing.cases import APPO, DQN, EACH_FEATURE, MASKED, PLAIN, PPO, RECURRENT, only
from minirl.testing.checks import check, contract_check
from minirl.testing.faults import Fault
from minirl.testing.mdp import END, Mdp, cut, finish, go, in_a_dict

REWARDS = {"A": -0.9, "B": -0.3, "C": 0.3, "D": 0.9}
BITS = {"A": (0, 0), "B": (0, 1), "C": (1, 0), "D": (1, 1), END: (0, 0)}

PART_LOST = Fault(
    "different observations look the same to the network",
    "Follow one observation from the env to the first layer: a part is dropped, overwritten or "
    "rounded away, or is laid out differently in training and in inference.",
)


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
        with lab.blaming(PART_LOST, lambda: lab.expect(learned(ONE_HOT), rewards, 0.1)):
            lab.expect(values, rewards, 0.1)
    lab.expect(values, rewards, 0.1)
    lab.has_seen_learning = True  # a library that takes only this space could not take the control


def floats(*numbers):
    return np.array(numbers, np.float32)


UNIT = spaces.Box(0, 1, (1,), np.float32)

# The check `observes_NAME`: its rule, its space, two bits as an observation, and its quick cases.
SPACES = {
    "matrix": (
        "A Box of two dimensions, in float64 and with fractions, is seen whole.",
        spaces.Box(-1, 1, (2, 3), np.float64),
        lambda a, b: np.array([[0, a - 0.5, 0], [0, 0, b - 0.5]]),
        PPO,
    ),
    "discrete": (
        "Each value of a Discrete observation is told from the others.",
        spaces.Discrete(4),
        lambda a, b: np.int64(2 * a + b),
        DQN,
    ),
    "shifted_discrete": (
        "A Discrete observation may start from a number other than 0.",
        spaces.Discrete(4, start=-2),
        lambda a, b: np.int64(2 * a + b - 2),
        (),
    ),
    "multi_discrete": (
        "Every component of a MultiDiscrete observation is seen.",
        spaces.MultiDiscrete([3, 4]),
        lambda a, b: np.array([1 + a, 2 + b]),
        (),
    ),
    "multi_discrete_grid": (
        "A MultiDiscrete observation with two axes is seen whole, or refused with a message.",
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        lambda a, b: np.array([[1, 2], [2 + a, b]]),
        (),
    ),
    "multi_binary": (
        "Every bit of a MultiBinary observation is seen.",
        spaces.MultiBinary(3),
        lambda a, b: np.array([a, 1, b], np.int8),
        (),
    ),
    "multi_binary_grid": (
        "A MultiBinary observation with two axes is seen whole, or refused with a message.",
        spaces.MultiBinary([2, 3]),
        lambda a, b: np.array([[0, a, 1], [1, 0, b]], np.int8),
        (),
    ),
    "dict": (  # its keys' order is neither the alphabet's nor, in the observations, the space's
        "Every entry of a Dict observation is seen, whatever the order of its keys.",
        spaces.Dict([("z", UNIT), ("a", UNIT), ("m", spaces.Discrete(2))]),
        lambda a, b: {"m": np.int64(1), "a": floats(b), "z": floats(a)},
        PPO + DQN,
    ),
    "tuple": (
        "Every entry of a Tuple observation is seen.",
        spaces.Tuple([spaces.Discrete(2), UNIT]),
        lambda a, b: (np.int64(a), floats(b)),
        (),
    ),
    "nested": (
        "Every leaf of Dicts and Tuples inside a Dict is seen.",
        spaces.Dict(outer=spaces.Dict(inner=UNIT), pair=spaces.Tuple([UNIT, spaces.Discrete(2)])),
        lambda a, b: {"outer": {"inner": floats(a)}, "pair": (floats(1), np.int64(b))},
        (),
    ),
}


def space_check(name, rule, space, encode, quick):
    probe = two_bits(space, encode)

    def body(lab):
        if name.endswith("_grid"):
            lab.rule_out_accident(probe, plainer=two_bits(*SPACES[name.removesuffix("_grid")][1:3]))
        require_told_apart(lab, probe)

    body.__name__, body.__doc__ = f"test_observes_{name}", rule
    # Libraries keep buffers of their own for Dicts, and one more for each feature.
    cases = PLAIN + (only(MASKED + RECURRENT, "ppo") if name == "dict" else ())
    return check(cases, PART_LOST, quick=quick)(body)


for name, row in SPACES.items():
    globals()[f"test_observes_{name}"] = space_check(name, *row)


# The same endings twice: plainly, and inside a Dict.
ENDINGS = Mdp(
    {"A": [cut("B")], "B": [cut("B", reward=1)], "C": [finish(-1, to="B")]}, starts=["A", "B", "C"]
)
ENDINGS_IN_A_DICT = replace(
    ENDINGS,
    observation_space=spaces.Dict(first=UNIT, second=UNIT),
    observations={s: {"first": floats(a), "second": floats(b)} for s, (a, b) in BITS.items()},
)

DICT_PATH = Fault(
    "Dict observations are bootstrapped from differently",
    "The buffer for Dict observations has code of its own. Check its next observation and flags.",
)


@check(PLAIN + only(MASKED, "ppo"), DICT_PATH)
def test_dict_endings(lab):
    """Terminations and truncations are valued the same with Dict observations as with vectors."""
    lab.expect_values_or_blame(lab.train_unless_refused(ENDINGS_IN_A_DICT), ENDINGS, DICT_PATH)


ENCODERS_MIXED = Fault(
    "the critic is sometimes read through the policy's encoder",
    "Use the critic's own encoder wherever a value is taken: in acting, bootstraps and the loss.",
)
SOMETIMES_CUT = Mdp({"A": [go("X"), cut("X")], "X": [finish(1)]}, starts=["A", "X"])


@check(only(EACH_FEATURE, "ppo") + APPO, ENCODERS_MIXED)
def test_separate_encoders(lab):
    """The values stay the same when the policy and the critic each train an encoder."""
    agent = lab.train(SOMETIMES_CUT, separate_encoders=True)
    lab.expect_values_or_blame(agent, SOMETIMES_CUT, ENCODERS_MIXED)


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


@check(PLAIN, PART_LOST)
def test_observes_image(lab):
    """A uint8 image with its channels last is learned from, in every channel."""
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


SCRAMBLED = Fault(
    "image axes are mixed up",
    "Move the channel axis to the front with a transpose, not a reshape, and only if it is last.",
)


def require_upright(lab, inputs):
    for layout, seen in inputs:
        expected = f"shape {SHAPE}, with each pixel in its place"
        observed = f"shape {seen.shape}, from an image with channels {layout}"
        lab.require(seen.shape == SHAPE, expected, observed, SCRAMBLED)
        misplaced = np.sum((seen > seen.min()) != (picture(1, 1) > 0))
        only_moved = np.sum(seen > seen.min()) == np.count_nonzero(picture(1, 1))
        fault = SCRAMBLED if only_moved else None
        lab.require(misplaced == 0, expected, f"{observed}; {misplaced} misplaced", fault)


@contract_check(PLAIN, SCRAMBLED, quick=PPO)
def test_image_layout(lab):
    """The first convolution gets [channels, height, width], whichever layout the env uses."""
    require_upright(lab, first_layer_inputs(lab))


UNSCALED = Fault("pixels are not scaled", "Divide uint8 images by 255 before the first layer.")
SCALED_TWICE = Fault(
    "pixels are scaled twice",
    "Divide by 255 in one place only: the wrapper, the preprocessing or the network.",
)


def require_scaled_once(lab, inputs):
    for layout, seen in inputs:
        span = np.ptp(seen)
        observed = f"white is {span:.3g} above black, from an image with channels {layout}"
        fault = UNSCALED if span > 100 else SCALED_TWICE if 0 < span < 0.02 else None
        lab.require(0.99 < span < 2.01, "white 1 or 2 above black", observed, fault)


@contract_check(PLAIN, UNSCALED, SCALED_TWICE, quick=PPO)
def test_image_scale(lab):
    """Pixels are scaled exactly once: at the first layer, white is 1 or 2 away from black."""
    require_scaled_once(lab, first_layer_inputs(lab))


SCALED_ANYWAY = Fault(
    "pixels are scaled although that is switched off",
    "Ask the setting wherever an image is divided by 255.",
)


@contract_check(PPO + DQN, SCALED_ANYWAY)
def test_image_left_raw(lab):
    """With scaling switched off, white is 255 away from black at the first layer."""
    for _, seen in first_layer_inputs(lab, raw_pixels=True):
        wrong = {SCALED_ANYWAY: [{"white": 1}, {"white": 2}]}
        lab.expect({"white": np.ptp(seen)}, {"white": 255}, 0.01, wrong, final=True)


@contract_check(PPO + DQN, SCRAMBLED, UNSCALED, SCALED_TWICE)
def test_dict_image(lab):
    """An image inside a Dict is laid out and scaled as one that stands alone."""
    inputs = list(first_layer_inputs(lab, {k: in_a_dict(probe) for k, probe in LAYOUTS.items()}))
    require_upright(lab, inputs)
    require_scaled_once(lab, inputs)
