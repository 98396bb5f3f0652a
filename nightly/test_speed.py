"""The benchmark: `make bench`. It reports timings and asserts none. Run nothing else beside it."""

import multiprocessing
from contextlib import closing
from dataclasses import replace
from statistics import median

import pytest

from nightly.speed import growth
from nightly.speed.sides import Side, by_turns, ratios
from nightly.speed.workloads import BY_NAME, WORKLOADS

pytestmark = pytest.mark.profile("bench")
PAIRS = 5


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_against_the_peer(workload, benchmark, note):
    with (
        closing(Side("minirl", workload)) as ours,
        closing(Side(workload.peer, workload)) as theirs,
    ):
        benchmark.pedantic(lambda: (ours.run(), theirs.run()), rounds=PAIRS)
    pairs = ratios(ours, theirs)
    figures = {"ratio": median(pairs), "aim": workload.aim, "ratios": pairs}
    figures |= {side.name: side.summary() for side in (ours, theirs)}
    benchmark.extra_info.update(figures)
    note(**figures)


@pytest.mark.parametrize("name", ["ppo", "dqn", "dqn-prioritized"])
def test_compiled_and_against_sbx(name, note):
    workload = BY_NAME[name]
    compiled, eager = Side("minirl", replace(workload, compile=True)), Side("minirl", workload)
    sb3, sbx = Side("sb3", workload), Side("sbx", replace(workload, steps=2 * workload.steps))
    by_turns([compiled, eager, sb3, sbx], PAIRS)
    pairs = {"compiled_over_eager": (compiled, eager), "compiled_over_sb3": (compiled, sb3)}
    pairs |= {"compiled_over_sbx": (compiled, sbx), "eager_over_sbx": (eager, sbx)}
    note(**{label: sorted(ratios(*pair)) for label, pair in pairs.items()})

    quick, slow = compiled.summary(), eager.summary()
    wait = quick["startup_seconds"] - slow["startup_seconds"]
    saved = (1 - 1 / median(ratios(compiled, eager))) / slow["steps_per_second"]  # on each step
    note(compiled=quick, eager=slow, sbx=sbx.summary())
    note(steps_to_break_even=round(wait / saved) if saved > 0 else None)


@pytest.mark.parametrize("measure", [growth.envs, growth.rollout, growth.capacity])
def test_ten_times_the_size(measure, note):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        small, large = (fresh_processes.apply(measure, [factor]) for factor in (1, 10))
    note(**{name: [round(small[name], 3), round(large[name], 3)] for name in small})
    assert large["megabytes"] < 12 * small["megabytes"]
