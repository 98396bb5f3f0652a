"""Atari: the library's preprocessing, against the bare emulator.

The game is Ms. Pac-Man, played without ever touching the joystick. It then runs the same course
whatever the no-op starts, sticky actions and frame skip: she eats a few dots and is caught three
times.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from minirl.testing import Unsupported
from minirl.testing.cases import PPO
from minirl.testing.checks import check
from minirl.testing.faults import Fault

NOOP, SKIP = 0, 4
START_UP_FRAMES = 60  # that a pipeline may spend on its own in a reset


@cache
def the_real_game():
    try:
        import ale_py.roms
    except ImportError:
        raise Unsupported("the Atari checks need minirl's [atari] extra") from None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    ale.loadROM(ale_py.roms.get_rom_path("ms_pacman"))
    ale.reset_game()
    screen, rewards, lives = ale.getScreenGrayscale(), [], [ale.lives()]
    while not ale.game_over():
        rewards.append(ale.act(ale_py.Action.NOOP))
        lives.append(ale.lives())
    deaths = np.flatnonzero(np.diff(lives))
    return SimpleNamespace(screen=screen, rewards=np.array(rewards), deaths=deaths)


def new_game(lab, life_loss=False):
    lab.needs("atari")
    the_real_game()
    return lab.adapter.make("atari", "MsPacman", life_loss)


def play(lab, life_loss):
    """For as long as one right game lasts, and a little more."""
    game = new_game(lab, life_loss)
    return [game.call("step", NOOP) for _ in range(len(the_real_game().rewards) // SKIP + 20)]


def endings(steps):
    return [time for time, step in enumerate(steps) if step.terminated]


def some_frames(lab):
    """Two inputs in a row, from when the ghosts are moving."""
    game = new_game(lab)
    for _ in range(100):
        game.call("step", NOOP)
    before = game.numbers("first_layer_input", shape=None)
    game.call("step", NOOP)
    return before, game.numbers("first_layer_input", shape=None)


SKIPPED_TWICE = Fault(
    "frames are skipped twice",
    "ALE/...-v5 skips four frames by itself. Make it with frameskip=1 under a wrapper that skips.",
)
TOO_FEW_SKIPPED = Fault("fewer than four frames pass in a step", "Repeat each action four times.")


@check(PPO, SKIPPED_TWICE, TOO_FEW_SKIPPED)
def test_atari_frames_per_step(lab):
    """One step of an Atari game is four frames.

    The emulator says how many frames the game lasts, and the library how many steps.
    """
    ends = endings(play(lab, life_loss=False))
    lab.require(bool(ends), "the game is over", "it still goes on", TOO_FEW_SKIPPED)
    frames = {"frames a step": len(the_real_game().rewards) / (ends[0] + 1)}
    twice = {SKIPPED_TWICE: {"frames a step": SKIP**2}}
    lab.expect(frames, {"frames a step": SKIP}, 0.2, twice, final=True)


STACK = Fault(
    "the frame stack is not the latest frames in order",
    "Copy each frame into the stack, and shift the stack by one at every step.",
)
PICTURE = Fault(
    "the frames are not pictures of the screen",
    "Turn the screen grey, resize it and stack it, channel first. Transpose, and never reshape.",
)


@check(PPO, STACK, PICTURE)
def test_atari_layout(lab):
    """The first convolution gets a stack of the latest grey screens, upright and channel first."""
    before, after = some_frames(lab)
    is_stack = after.ndim == 3 and 1 < len(after) < min(after.shape[1:])
    lab.require(is_stack, "[frames, height, width]", f"shape {after.shape}", PICTURE)
    screen = the_real_game().screen
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(screen.shape, after.shape[1:], strict=True)
    )
    likeness = min(np.corrcoef(x.ravel(), screen[rows][:, columns].ravel())[0, 1] for x in after)
    lab.require(likeness > 0.7, "correlation near 1 with the screen", f"{likeness:.2f}", PICTURE)
    shifted = np.allclose(before[1:], after[:-1]) or np.allclose(before[:-1], after[1:])
    distinct = not np.allclose(after[0], after[-1])
    observed = "equal frames" if not distinct else "the same" if shifted else "other frames"
    lab.require(shifted and distinct, "the last step's frames, moved on by one", observed, STACK)


STACK_KEPT = Fault(
    "the frame stack keeps frames of the last game",
    "At a reset, fill the stack with zeros or with the first frame.",
)


@check(PPO, STACK_KEPT)
def test_atari_stack_reset(lab):
    """A new game's frame stack holds no frame of the last one."""
    game, frames = new_game(lab), len(the_real_game().rewards)
    for _ in range((frames - START_UP_FRAMES) // SKIP):
        game.call("step", NOOP)
    for _ in range(START_UP_FRAMES):
        old = game.numbers("first_layer_input", shape=None)
        if game.call("step", NOOP).terminated:
            break
    else:
        lab.require(False, "a game that ends", "it still goes on")
    game.call("step", NOOP)  # by now the new game has begun, however the library resets
    new = game.numbers("first_layer_input", shape=None)
    kept = sum(any(np.array_equal(frame, other) for other in old) for frame in new)
    lab.require(kept == 0, "no frame of the last game", f"{kept} such frames", STACK_KEPT)


UNSCALED = Fault("Atari frames are not scaled", "Divide them by 255 before the first layer.")
SCALED_TWICE = Fault(
    "Atari frames are scaled twice",
    "Divide by 255 in one place only: the wrapper, the preprocessing or the network.",
)


@check(PPO, UNSCALED, SCALED_TWICE)
def test_atari_scale(lab):
    """Atari frames are scaled exactly once, to a range of 1 or 2 from black to white."""
    # Resizing dims the brightest specks a little.
    span = np.ptp(some_frames(lab)[1]) / np.ptp(the_real_game().screen) * 255
    fault = UNSCALED if span > 100 else SCALED_TWICE if 0 < span < 0.02 else None
    lab.require(0.7 < span < 2.1, "white 1 or 2 above black", f"{span:.3g} above", fault)


RESTARTS = Fault(
    "a lost life restarts the whole game",
    "After a lost life, go on with the same game. Reset the emulator only when the game is over.",
)
LIVES_IGNORED = Fault(
    "a lost life does not end the return", "When asked to, set `terminated` as the lives go down."
)


@check(PPO, RESTARTS, LIVES_IGNORED, quick=PPO)
def test_atari_lives(lab):
    """If lost lives count as terminations, each one does, and the same game goes on.

    The three lives last for different times, so a first life played again shows.
    """
    frames = SKIP * np.array(endings(play(lab, life_loss=True)))
    deaths = the_real_game().deaths
    right = frames == pytest.approx(deaths, abs=START_UP_FRAMES)
    at_game_over = frames == pytest.approx(deaths[-1:], abs=START_UP_FRAMES)
    repeats = len(frames) > 1 and abs(frames[1] - 2 * frames[0]) < START_UP_FRAMES
    fault = LIVES_IGNORED if at_game_over else RESTARTS if repeats else None
    lab.require(right, f"terminations near frames {deaths}", f"at {frames}", fault)


REWARDS_LOST = Fault(
    "rewards of skipped frames are lost", "Add up the rewards of all four frames, and then clip."
)


@check(PPO, REWARDS_LOST)
def test_atari_rewards(lab):
    """The learner gets every reward of the game, whichever frame of a step pays it."""
    given = [step.reward for step in play(lab, life_loss=False)]
    if None in given:
        raise Unsupported("the adapter's Atari steps have no reward")
    rewards = the_real_game().rewards
    raw, clipped = rewards.sum(), np.sign(rewards).sum()
    expected, observed = f"{raw} in all, or {clipped} if clipped", f"{sum(given):g}"
    lab.require(sum(given) in (raw, clipped), expected, observed, REWARDS_LOST)


SCORE_CLIPPED = Fault(
    "the reported Atari score is of clipped rewards", "Add up the score before clipping."
)
SCORE_PER_LIFE = Fault(
    "the reported Atari score is of one life", "Report a score only when the whole game is over."
)


@check(PPO, SCORE_CLIPPED, SCORE_PER_LIFE, quick=PPO)
def test_atari_score(lab):
    """The reported score is the raw score of a whole game, even if lost lives end episodes."""
    scores = [step.score for step in play(lab, life_loss=True) if step.score is not None]
    rewards = the_real_game().rewards
    clipped = scores[:1] == [np.sign(rewards).sum()]
    fault = SCORE_CLIPPED if clipped else SCORE_PER_LIFE if len(scores) > 1 else None
    lab.require(scores == [rewards.sum()], f"one score, {rewards.sum()}", f"{scores}", fault)
