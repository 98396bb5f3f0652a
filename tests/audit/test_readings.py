"""Correct trainers raise no alarm, and what cannot be read is not judged. The nightly has more."""

import numpy as np
import pytest

from minirl.audit import recording
from minirl.audit.table.critic import UpdateCritic
from minirl.audit.table.errors import read_errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.roles import Roles
from nightly.audit.choices import CHOICES
from nightly.audit.correct import COMBINATIONS, LIBRARIES
from nightly.audit.interfaces import INTERFACES
from nightly.audit.recordings import FOLDER, PLANTED, SAVED, replay
from nightly.audit.unread import CHECKS
from tests.helpers import skip_without_fork

# These test the recorder too, as do the quick cells of conformance/.
LIVE = [
    "dqn-2learners",
    "asynchronous",
    "sb3-sac",
    "images-in-a-dict-and-several-choices",
    "actors-a-rollout-behind",
    "running-value-normalizer",
    "counts-its-own-steps",
    "reads-info-and-shapes-its-reward",
    "four-results",
    "discrete-observation-in-bits",
    "agents-in-dicts",
    "twins-in-one-tensor-and-one-backward",
    "another-distribution-before-the-draw",
    "a-first-layer-for-the-action-and-a-stack-into-a-buffer",
    "a-softmax-that-is-not-used",
    "noisy-layers",
]


@pytest.mark.parametrize("name", LIVE)
def test_the_settings_read_are_those_given(name, tmp_path):
    correct = (LIBRARIES | CHOICES | COMBINATIONS | INTERFACES)[name]
    skip_without_fork(getattr(correct, "trainer", None))
    correct.check(tmp_path)


@pytest.mark.parametrize("name", ["period-in-episodes", "shaped-reward-holds-the-bootstrap"])
def test_what_cannot_be_read_is_not_judged(name, tmp_path):
    CHECKS[name](tmp_path)


@pytest.mark.parametrize("name", [name for name in SAVED if name not in PLANTED])
def test_a_saved_recording_raises_no_alarm(name, tmp_path):
    replay(name, tmp_path)


def test_a_fragment_goes_on_in_an_update_whose_rows_are_mostly_unnamed():
    """A normaliser can hide them. Here only the first two steps of a fragment keep their names."""
    world = recording.load(next(FOLDER.glob("actor-keeps-its-first-weights.*")))
    roles = Roles(Recording(world, world.learners[0]))
    errors, steps = read_errors(roles), roles.recording.steps
    in_update = errors.time == errors.time[-1]
    trained = errors.observation[in_update & errors.trained]
    first = trained[np.isin(steps.next[trained], trained)][0]
    errors.observation[in_update & ~np.isin(errors.observation, [first, steps.next[first]])] = -1
    visit = errors[in_update & (errors.observation == first)]
    assert len(visit)
    assert not UpdateCritic(roles, errors).is_last_of_rollout(visit.observation, visit).any()
