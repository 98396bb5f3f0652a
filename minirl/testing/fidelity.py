"""Whether a training was the one that the task asked for, as the env saw it."""

from minirl.testing.faults import Fault
from minirl.testing.protocol import Task
from minirl.testing.witness import Journal

ENVS_DROPPED = Fault(
    "the task's num_envs is not followed",
    "Look at the adapter first: it must pass `task.num_envs` on. If the trainer cannot take it, "
    'say so there, as in `fixed = {"num_envs": 1}`.',
)
STEPS_DROPPED = Fault(
    "the task's steps are not followed",
    "Training is as long whatever the task says. Look at the adapter first: it must pass "
    "`task.steps` and `task.rollout_length` on.",
)
MISCOUNTED = Fault(
    "steps are miscounted", "Count one step for each env that really steps, over all learners."
)


def envs_asked(task: Task) -> int:
    return task.num_envs * task.case.learners


def envs_used(journal: Journal) -> int:
    """Without a copy that a library only tries out, for a step or two."""
    longest = max(map(len, journal.copies), default=0)
    return sum(10 * len(steps) >= longest for steps in journal.copies)


def step_slack(task: Task) -> int:
    return 2 * task.rollout_steps * task.case.learners


def is_cut_short(journal: Journal, task: Task) -> bool:
    return len(journal.steps) < task.steps / 2 - step_slack(task)


def is_far_off(journal: Journal, task: Task) -> bool:
    """By a factor of two in steps. APPO's actors may run ahead as far as they like."""
    too_many = len(journal.steps) > 2 * task.steps + step_slack(task)
    return (too_many and task.case.algorithm != "appo") or is_cut_short(journal, task)
