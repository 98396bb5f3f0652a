"""Whether a training was the one that the task asked for, as the env saw it."""

from minirl.testing.protocol import Task
from minirl.testing.witness import Journal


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
