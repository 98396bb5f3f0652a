"""The values at which a learner comes to rest on a probe, whether it is right or faulty.

A `Learner` says how targets are built. The solver sets every value to the mean of its targets,
until nothing moves, with uniformly random legal actions as the behaviour. So probes that are read
through V make actions irrelevant, and those read through Q are played with epsilon 1.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Literal

import numpy as np

from minirl.testing.mdp import END, Mdp, Move, go, look_of
from minirl.testing.protocol import Task

# Whose value stands in for the future: the observation that the step led to, the next episode's
# first one, the one before the step, the next one seen with a blank memory, or none.
Bootstrap = Literal["next", "reset", "previous", "blank", "nothing"]
Ending = Literal["termination", "truncation"]
Table = dict[tuple[str, int], float]  # (state, action) -> value

ENDLESS_TRACE = 16  # steps; stands for no limit, since a probe's episodes are far shorter
MAX_SWEEPS = 300


@dataclass(frozen=True)
class Learner:
    """How a learner builds its targets. The defaults are right; a fault changes one of them."""

    gamma: float
    lam: float
    n: int  # most rewards in one target
    backup: Literal["max", "mean", "min"]  # how a state's value follows from its actions' values
    memory: bool  # tells apart states that look alike
    within_episode: Bootstrap = "next"
    at_truncation: Bootstrap = "next"
    at_termination: Bootstrap = "nothing"
    at_both: Bootstrap = "nothing"  # terminated and truncated on the same step
    sees_later_terminations: bool = True  # those after the first step of a window
    trace_outlives: tuple[Ending, ...] = ()
    memory_outlives: tuple[Ending, ...] = ()
    bootstrap_power: Literal["steps", "one", "n"] = "steps"  # of gamma
    discounts_rewards: bool = True
    masks_bootstrap: bool = True
    trains_reset_rows: bool = False
    reward_limit: float = np.inf
    centres_rewards: bool = False
    pools_states: bool = False  # every value is pulled to the mean of all targets

    @classmethod
    def of(cls, task: Task) -> "Learner":
        """The learner that the task asks for."""
        case = task.case
        if case.algorithm == "dqn":
            return cls(task.gamma, 1.0, case.n_step, "max", case.recurrent)
        lam = task.gae_lambda if case.algorithm == "ppo" else 1.0
        return cls(task.gamma, lam, ENDLESS_TRACE, "mean", case.recurrent)


def solve(mdp: Mdp, learner: Learner) -> Table | None:
    """The resting value of each legal action in each state, or None if the values never settle."""
    if learner.trains_reset_rows:
        mdp = _with_reset_rows(mdp)
    visits = _visit_frequencies(mdp)
    if learner.centres_rewards:
        mdp = _with_centred_rewards(mdp, visits)
    groups = _indistinguishable(mdp, learner)
    table = dict.fromkeys(visits, 0.0)
    for _ in range(MAX_SWEEPS):
        targets = _expected_targets(mdp, learner, table)
        updated = {}
        for group in groups:
            mean = fmean([targets[pair] for pair in group], [visits[pair] for pair in group])
            updated.update(dict.fromkeys(group, mean))
        if max(abs(updated[pair] - table[pair]) for pair in table) < 1e-9:
            return updated
        table = updated
    return None


def _expected_targets(mdp: Mdp, learner: Learner, table: Table) -> Table:
    # An illegal action's value is whatever a state that looks the same has taught it.
    by_look = {(look_of(state), action): value for (state, action), value in table.items()}

    @cache
    def value(state: str) -> float:
        if state == END:
            return 0.0
        values = [table[state, action] for action in mdp.legal(state)]
        if not learner.masks_bootstrap:
            values = [by_look.get((look_of(state), a), -np.inf) for a in range(mdp.actions)]
        backups = {"max": max(values), "mean": sum(values) / len(values), "min": min(values)}
        return float(backups[learner.backup])

    def bootstrap(state: str, move: Move) -> float:
        match _bootstrap_kind(learner, move):
            case "next":
                return value(move.to)
            case "reset":
                return fmean(map(value, mdp.restarts(move)))
            case "previous":
                return value(state)
            case "blank":
                twins = (start for start in mdp.starts if look_of(start) == look_of(move.to))
                return value(next(twins, move.to))
            case "nothing":
                return 0.0

    def rest_of_target(state: str, move: Move, steps: int) -> float:
        """What the target gains from its `steps`-th step on, discounted to its first."""
        power = {"steps": steps, "one": 1, "n": learner.n if move.ends else steps}
        discount = learner.gamma ** power[learner.bootstrap_power]
        reward = float(np.clip(move.reward, -learner.reward_limit, learner.reward_limit))
        total = reward * (learner.gamma ** (steps - 1) if learner.discounts_rewards else 1)
        overlooked = move.terminated and steps > 1 and not learner.sees_later_terminations
        total += discount * (value(move.to) if overlooked else bootstrap(state, move))
        if steps < learner.n and (not move.ends or _ending(move) in learner.trace_outlives):
            onward = mdp.restarts(move) if move.ends else [move.to]
            # A trace adds the next TD errors. A window that runs on gives up its bootstrap.
            runs_on = move.ends and learner.n != ENDLESS_TRACE
            replaced = bootstrap(state, move) if runs_on else fmean(map(value, onward))
            total += learner.lam * (fmean(tail(s, steps + 1) for s in onward) - discount * replaced)
        return total

    def action_tail(state: str, action: int, steps: int) -> float:
        return fmean(rest_of_target(state, move, steps) for move in mdp.moves(state, action))

    @cache
    def tail(state: str, steps: int) -> float:
        return fmean(action_tail(state, action, steps) for action in mdp.legal(state))

    return {(state, action): action_tail(state, action, 1) for state, action in table}


def _ending(move: Move) -> Ending:
    return "termination" if move.terminated else "truncation"


def _bootstrap_kind(learner: Learner, move: Move) -> Bootstrap:
    if move.terminated:
        return learner.at_both if move.truncated else learner.at_termination
    return learner.at_truncation if move.truncated else learner.within_episode


def _visit_frequencies(mdp: Mdp) -> Table:
    """How often each pair of state and action is met in the long run."""
    index = {state: i for i, state in enumerate(mdp.states)}
    chain = np.zeros((len(index), len(index)))  # [from, to]
    for state in index:
        legal = mdp.legal(state)
        for action in legal:
            moves = mdp.moves(state, action)
            for move in moves:
                onward = mdp.restarts(move) if move.ends else [move.to]
                for to in onward:
                    chain[index[state], index[to]] += 1 / (len(legal) * len(moves) * len(onward))
    # Resting half the time keeps the long-run frequencies, and makes a cycle converge to them.
    lazy_chain = (chain + np.eye(len(index))) / 2
    frequency = np.linalg.matrix_power(lazy_chain, 4096)[index[mdp.starts[0]]]
    return {
        (state, action): frequency[i] / len(mdp.legal(state))
        for state, i in index.items()
        for action in mdp.legal(state)
    }


def _indistinguishable(mdp: Mdp, learner: Learner) -> list[list[tuple[str, int]]]:
    """The sets of (state, action) that must share one value."""
    # Memory that outlives an episode makes the next one's start look like a continuation.
    blurred = {
        look_of(move.restart)
        for move in mdp.all_moves()
        if move.restart and _ending(move) in learner.memory_outlives
    }
    groups = defaultdict(list)
    for state in mdp.states:
        seen = state if learner.memory and look_of(state) not in blurred else look_of(state)
        for action in mdp.legal(state):
            groups[None if learner.pools_states else (seen, action)].append((state, action))
    return list(groups.values())


def _with_centred_rewards(mdp: Mdp, visits: Table) -> Mdp:
    rewards = [fmean(move.reward for move in mdp.moves(*pair)) for pair in visits]
    mean = fmean(rewards, list(visits.values()))
    states = {
        state: [replace(move, reward=move.reward - mean) for move in moves]
        for state, moves in mdp.states.items()
    }
    return replace(mdp, states=states)


def _with_reset_rows(mdp: Mdp) -> Mdp:
    """Add the row that next-step autoreset puts between episodes, as though it were a real step."""
    rows: dict[str, list[Move]] = {}

    def reroute(move: Move) -> Move:
        if not move.ends:
            return move
        row = f"{look_of(move.to)}/reset to {move.restart}"
        rows[row] = [go(start) for start in mdp.restarts(move)]
        return replace(move, restart=row)

    states = {state: [reroute(move) for move in moves] for state, moves in mdp.states.items()}
    return replace(mdp, states=states | rows)
