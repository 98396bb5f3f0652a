"""The benchmark: `make bench`. It reports timings and asserts none. Run nothing else beside it."""

import multiprocessing
from contextlib import closing
from statistics import median

import pytest

from nightly.speed import growth
from nightly.speed.sides import Side
from nightly.speed.workloads import WORKLOADS

pytestmark = pytest.mark.profile("bench")
PAIRS = 5


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_against_the_peer(workload, benchmark, note):
    with (
        closing(Side("minirl", workload)) as ours,
        closing(Side(workload.peer, workload)) as theirs,
    ):
        benchmark.pedantic(lambda: (ours.run(), theirs.run()), rounds=PAIRS)
    speeds = zip(ours.each("steps_per_second"), theirs.each("steps_per_second"), strict=True)
    ratios = [round(mine / other, 2) for mine, other in speeds]
    figures = {"ratio": median(ratios), "aim": workload.aim, "ratios": ratios}
    figures |= {side.name: side.summary() for side in (ours, theirs)}
    benchmark.extra_info.update(figures)
    note(**figures)
    # The comparison is fair only if minirl does at least the peer's work.
    assert median(ours.each("updates_per_step")) >= 0.98 * median(theirs.each("updates_per_step"))


@pytest.mark.parametrize("measure", [growth.envs, growth.rollout, growth.capacity])
def test_ten_times_the_size(measure, note):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        small, large = (fresh_processes.apply(measure, [factor]) for factor in (1, 10))
    note(**{name: [round(small[name], 3), round(large[name], 3)] for name in small})
    assert large["megabytes"] < 12 * small["megabytes"]
