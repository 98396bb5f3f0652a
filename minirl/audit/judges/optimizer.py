"""What happens between `backward` and the weights: accumulation, clipping, and who moves."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from minirl.audit.findings import Check, Finding, Result, Setting
from minirl.audit.judges import obstacles
from minirl.audit.recorder.records import Applied, Backward, Clipping
from minirl.audit.table.recording import Recording
from minirl.audit.table.statistics import rounded
from minirl.rules import faults

ACCUMULATION = Check("gradient_accumulation", "each step applies only the gradients since the last")
CLIPPING = Check("gradient_clipping", "backward, then the clip, then the step")


def judge_optimizer(recording: Recording, heads: Collection[int]) -> Iterator[Finding]:
    """`heads` are the layers that are meant to learn, which a target network's are not."""
    yield _judge_movement(recording, heads)
    if recording.all(Applied):
        yield from _judge_accumulation(recording)
        yield from _judge_clipping(recording)
    else:
        yield from (check.unread(obstacles.NO_OPTIMIZER) for check in (ACCUMULATION, CLIPPING))


def _judge_movement(recording: Recording, heads: Collection[int]) -> Result:
    check = Check("parameters_move", "every trainable parameter moves")
    reached = {number for update in recording.updates for number in update.backward.carried}
    bare = [parameter for parameter in recording.parameters.values() if not parameter.feeds]
    # A copy of a network has bare parameters too, so an idle one counts only if it is alone.
    bare = [p for p in bare if p.number in reached & recording.applied or len(bare) == 1]
    learners = [parameter for parameter in recording.feeding(heads) + bare if parameter.trainable]
    times, sketches = recording.sketches(learners)
    if len(recording.updates) < 8 or len(sketches) < 8:
        return check.too_few("updates")
    if not (is_finite := np.isfinite(sketches).all(0)).all():
        first, lost_at = learners[is_finite.argmin()], times[np.isfinite(sketches).all(1).argmin()]
        before = (update for update in recording.updates if update.time < lost_at)
        if not all(answer.output.real for update in before for answer, _ in update.derivatives):
            return check.unread(obstacles.PUPPETS_NAN)
        example = f"{first.name} was no longer finite after {len(recording.updates)} updates."
        found = f"{(~is_finite).sum()} of {len(learners)} are not finite"
        return check._replace(site=recording.site(())).failed(faults.NAN_WEIGHTS, found, example)
    still = [learners[column] for column in np.flatnonzero(np.ptp(sketches, axis=0) == 0)]
    if not still:
        return check.passed(f"all {len(learners)} parameters moved")
    fault = faults.NO_STEP if len(still) == len(learners) else faults.NOT_OPTIMIZED
    norms = [step.norms.get(still[0].number, 1) for step in recording.all(Applied)] or [1]
    fault = fault if still[0].number in reached and any(norms) else faults.NO_GRADIENT
    names = ", ".join(parameter.name for parameter in still[:4]) + ", ..." * (len(still) > 4)
    example = (
        f"{still[0].name} is what it was at the start, after {len(recording.updates)} updates."
    )
    check = check._replace(site=still[0].site)
    return check.failed(fault, f"{len(still)} never moved: {names}", example)


def _judge_accumulation(recording: Recording) -> Iterator[Finding]:
    spent: set[int] = set()  # parameters whose gradient was applied, and is still there
    pending = Counter[int]()  # by parameter: the backwards that are in its gradient
    counts = []
    for _, event in recording.merged(Backward, Applied):
        if isinstance(event, Backward):
            for number, carried in event.carried.items():
                pending[number] = pending[number] + 1 if carried else 1
            spent -= {number for number, carried in event.carried.items() if not carried}
            continue
        if reused := [number for number in event.norms if number in spent and pending[number]]:
            found = "a step applies gradients that an earlier step has already applied"
            name = recording.parameters[reused[0]].name
            example = f"{name} still held its last gradient at the next `backward`."
            check = ACCUMULATION._replace(site=event.site)
            yield check.failed(faults.STALE_GRADIENTS, found, example)
            return
        counts.append(max((pending.pop(number, 0) for number in event.norms), default=0))
        spent |= set(event.norms)
    yield Setting("backwards_per_step", int(np.median(counts)))
    yield ACCUMULATION.passed()


def _judge_clipping(recording: Recording) -> Iterator[Finding]:
    clips, steps = recording.all(Clipping), recording.all(Applied)
    norms = [float(np.linalg.norm(list(step.norms.values()))) for step in steps]
    if not clips:  # the script may clip by hand
        limit = _ceiling(norms)
        note = "" if limit else "no gradient reached a limit"
        hidden = None if limit else (0.999 * max(norms), np.inf)
        yield Setting("max_grad_norm", limit, note, hidden=hidden)
        if limit := _ceiling([step.largest for step in steps]):
            yield Setting("max_grad_value", limit)
        yield CLIPPING.passed("no call of `clip_grad_norm_`")
        return
    if scaled := next((clip for clip in clips if clip.scaled), None):
        found = "the clip comes between the scaled `backward` and `unscale_`"
        example = f"at the usual scale of 65,536, the limit acts as {scaled.limit / 2**16:.2g}."
        check = CLIPPING._replace(site=scaled.site)
        yield check.failed(faults.SCALED_GRADIENT_CLIP, found, example)
        return
    if any(clip.scaled is None for clip in clips):
        yield CLIPPING.unread(obstacles.OWN_UNSCALING)
        return
    yield Setting("max_grad_norm", clips[0].limit)
    waiting: list[Clipping] = []  # those that no backward has undone
    effective = set()
    for _, event in recording.merged(Backward, Applied, Clipping):
        if isinstance(event, Clipping):
            waiting.append(event)
        elif isinstance(event, Applied):
            effective |= {
                clip.site for clip in waiting if clip.parameters.intersection(event.norms)
            }
        else:
            waiting = [
                c for c in waiting if c.parameters and c.parameters.isdisjoint(event.carried)
            ]
    idle = next((clip for clip in clips if clip.site not in effective), None)
    if idle is None:
        yield CLIPPING.passed()
        return
    found = "the clip comes before `backward` or after the step, or is given other parameters"
    example = f"the limit is {idle.limit:g}, and the longest applied gradient was {max(norms):.4g}."
    yield CLIPPING._replace(site=idle.site).failed(faults.IDLE_GRADIENT_CLIP, found, example)


def _ceiling(sizes: list[float]) -> float | None:
    """A limit shows as a largest size that recurs exactly, and is a round number."""
    if not np.isfinite(sizes).all():
        return None
    top = rounded(max(sizes), 1e-5)
    recurs = np.isclose(sizes, top, rtol=1e-5).sum() >= 3
    return top if top and recurs and top == float(f"{top:.2g}") else None
