"""Atari: the library's preprocessing, against the bare emulator.

The game is Ms. Pac-Man, played without ever touching the joystick. It then runs the same course
whatever the no-op starts, sticky actions and frame skip: she eats a few dots and is caught three
times.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from minirl.rules import faults
from minirl.testing import Unsupported
from minirl.testing.cases import PPO
from minirl.testing.checks import check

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


@check(PPO)
def atari_frames_per_step(lab):
    """The emulator says how many frames the game lasts, and the library how many steps."""
    ends = endings(play(lab, life_loss=False))
    lab.require(bool(ends), "the game is over", "it still goes on", faults.TOO_FEW_SKIPPED)
    frames = {"frames a step": len(the_real_game().rewards) / (ends[0] + 1)}
    twice = {faults.SKIPPED_TWICE: {"frames a step": SKIP**2}}
    lab.expect(frames, {"frames a step": SKIP}, 0.2, twice, final=True)


@check(PPO)
def atari_layout(lab):
    before, after = some_frames(lab)
    is_stack = after.ndim == 3 and 1 < len(after) < min(after.shape[1:])
    lab.require(is_stack, "[frames, height, width]", f"shape {after.shape}", faults.WRONG_PICTURE)
    screen = the_real_game().screen
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(screen.shape, after.shape[1:], strict=True)
    )
    likeness = min(np.corrcoef(x.ravel(), screen[rows][:, columns].ravel())[0, 1] for x in after)
    lab.require(
        likeness > 0.7,
        "correlation near 1 with the screen",
        f"{likeness:.2f}",
        faults.WRONG_PICTURE,
    )
    shifted = np.allclose(before[1:], after[:-1]) or np.allclose(before[:-1], after[1:])
    distinct = not np.allclose(after[0], after[-1])
    observed = "equal frames" if not distinct else "the same" if shifted else "other frames"
    lab.require(
        shifted and distinct,
        "the last step's frames, moved on by one",
        observed,
        faults.WRONG_STACK,
    )


@check(PPO)
def atari_stack_reset(lab):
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
    lab.require(kept == 0, "no frame of the last game", f"{kept} such frames", faults.STACK_KEPT)


@check(PPO)
def atari_scale(lab):
    # Resizing dims the brightest specks a little.
    span = np.ptp(some_frames(lab)[1]) / np.ptp(the_real_game().screen) * 255
    fault = faults.UNSCALED if span > 100 else faults.SCALED_TWICE if 0 < span < 0.02 else None
    lab.require(0.7 < span < 2.1, "white 1 or 2 above black", f"{span:.3g} above", fault)


@check(PPO, quick=PPO)
def atari_lives(lab):
    """The three lives last for different times, so a first life played again shows."""
    frames = SKIP * np.array(endings(play(lab, life_loss=True)))
    deaths = the_real_game().deaths
    right = frames == pytest.approx(deaths, abs=START_UP_FRAMES)
    at_game_over = frames == pytest.approx(deaths[-1:], abs=START_UP_FRAMES)
    repeats = len(frames) > 1 and abs(frames[1] - 2 * frames[0]) < START_UP_FRAMES
    fault = faults.LIVES_IGNORED if at_game_over else faults.GAME_RESTARTS if repeats else None
    lab.require(right, f"terminations near frames {deaths}", f"at {frames}", fault)


@check(PPO)
def atari_rewards(lab):
    given = [step.reward for step in play(lab, life_loss=False)]
    if None in given:
        raise Unsupported("the adapter's Atari steps have no reward")
    rewards = the_real_game().rewards
    raw, clipped = rewards.sum(), np.sign(rewards).sum()
    expected, observed = f"{raw} in all, or {clipped} if clipped", f"{sum(given):g}"
    lab.require(sum(given) in (raw, clipped), expected, observed, faults.REWARDS_LOST)


@check(PPO, quick=PPO)
def atari_score(lab):
    scores = [step.score for step in play(lab, life_loss=True) if step.score is not None]
    rewards = the_real_game().rewards
    clipped = scores[:1] == [np.sign(rewards).sum()]
    fault = faults.SCORE_CLIPPED if clipped else faults.SCORE_PER_LIFE if len(scores) > 1 else None
    lab.require(scores == [rewards.sum()], f"one score, {rewards.sum()}", f"{scores}", fault)
