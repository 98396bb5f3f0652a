"""What happens between `backward` and the weights: accumulation, clipping, and who moves."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.fitting import rounded
from minirl.audit.recorder.records import Applied, Backward, Clipping, Weights
from minirl.audit.table.recording import Recording


def judge_optimizer(recording: Recording, heads: Collection[int]) -> Iterator[Finding]:
    """`heads` are the layers that are meant to learn, which a target network's are not."""
    yield _judge_movement(recording, heads)
    if not recording.all(Applied):
        obstacle = "no step of a torch optimizer was seen"
        for rule in "gradient_accumulation", "gradient_clipping":
            yield unread(rule, obstacle, "Use an optimizer of `torch.optim`, and call its `step`.")
        return
    yield from _judge_accumulation(recording)
    yield from _judge_clipping(recording)


def _judge_movement(recording: Recording, heads: Collection[int]) -> Result:
    rule, history = "parameters_move", defaultdict[int, list[float]](list)
    if len(recording.updates) < 8:
        return too_few(rule, "updates")
    for weights in recording.all(Weights):
        for number, sketch in weights.sketches.items():
            history[number].append(sketch)
    reached = {number for update in recording.updates for number in update.backward.carried}
    bare = [p for p in recording.parameters.values() if not p.feeds and p.trainable]
    # A copy of a network has bare parameters too, so an unreached one counts only if it is alone.
    learners = [
        p for p in bare if (p.number in reached and p.number in recording.applied) or len(bare) == 1
    ]
    learners += [
        p for p in recording.parameters.values() if p.trainable and not p.feeds.isdisjoint(heads)
    ]
    still = [p for p in learners if len(history[p.number]) > 4 and len(set(history[p.number])) == 1]
    if not still:
        return passed(rule, f"all {len(learners)} parameters moved")
    names = ", ".join(p.name for p in still[:4]) + (", ..." if len(still) > 4 else "")
    if still[0].number not in reached:
        diagnosis = "no gradient reaches some parameters"
        fix = (
            "Look for a `detach` or `no_grad` after this layer, or a term that the loss leaves out."
        )
    elif len(still) == len(learners):
        diagnosis = "no weight ever changes"
        fix = "Call `zero_grad`, `backward` and `step` in this order, on this network's optimizer."
    else:
        diagnosis = "the optimizer leaves out some parameters"
        fix = "Give them to the optimizer. Layers in a plain list need `nn.ModuleList`."
    expected, observed = "every trainable parameter moves", f"{len(still)} never moved: {names}"
    example = (
        f"{still[0].name} is what it was at the start, after {len(recording.updates)} updates."
    )
    return Result(rule, "fail", expected, observed, diagnosis, example, fix, still[0].site)


def _judge_accumulation(recording: Recording) -> Iterator[Finding]:
    uncleared: set[int] = set()  # were applied, and have held a gradient at each backward since
    pending: dict[int, int] = defaultdict(int)  # backwards since they were last cleared
    counts, reused = [], []
    for _, event in recording.merged(Backward, Applied):
        if isinstance(event, Backward):
            for number, carried in event.carried.items():
                pending[number] = pending[number] + 1 if carried else 1
                uncleared -= set() if carried else {number}
            continue
        reused += [
            (number, event.site)
            for number in event.norms
            if number in uncleared and pending[number]
        ]
        counts.append(max((pending.pop(number, 0) for number in list(event.norms)), default=0))
        uncleared |= set(event.norms)
    expected = "each step applies only the gradients since the step before"
    if not reused:
        yield Setting("backwards_per_step", int(np.median(counts)))
        yield passed("gradient_accumulation", expected, expected)
        return
    number, site = reused[0]
    yield Result(
        "gradient_accumulation",
        "fail",
        expected,
        "a step applies gradients that an earlier step has already applied",
        "gradients are not cleared",
        f"{recording.parameters[number].name} still held its last gradient at the next `backward`.",
        "Call `zero_grad()` after each step, or before each step's first `backward`.",
        site,
    )


def _judge_clipping(recording: Recording) -> Iterator[Finding]:
    rule, clippings, steps = "gradient_clipping", recording.all(Clipping), recording.all(Applied)
    if not clippings:
        norms = [float(np.linalg.norm(list(step.norms.values()))) for step in steps]
        by_value = _ceiling([step.largest for step in steps])
        yield Setting(
            "max_grad_norm", _ceiling(norms), "" if _ceiling(norms) else "none was reached"
        )
        if by_value:
            yield Setting("max_grad_value", by_value)
        yield passed(rule, "no call of `clip_grad_norm_`")
        return
    yield Setting("max_grad_norm", clippings[0].limit)
    waiting: list[Clipping] = []
    effective = set()
    for _, event in recording.merged(Backward, Applied, Clipping):
        if isinstance(event, Clipping):
            waiting.append(event)
        elif isinstance(event, Applied):
            effective |= {
                clip.site for clip in waiting if not clip.parameters.isdisjoint(event.norms)
            }
        else:
            waiting = [clip for clip in waiting if clip.parameters.isdisjoint(event.carried)]
    idle = [clip for clip in clippings if clip.site not in effective]
    expected = "backward, then the clip, then the step"
    if not idle:
        yield passed(rule, expected, expected)
        return
    largest = max(float(np.linalg.norm(list(step.norms.values()))) for step in steps)
    yield Result(
        rule,
        "fail",
        expected,
        "the clip comes before `backward` or after the step, or is given other parameters",
        "the gradient clip has no effect",
        f"the limit is {idle[0].limit:g}, and the longest gradient that was applied was {largest:.4g}.",
        "Call `clip_grad_norm_` between `backward` and `step`, on the parameters that are trained.",
        idle[0].site,
    )


def _ceiling(sizes: list[float]) -> float | None:
    """A limit shows as a largest size that recurs exactly, and is a round number."""
    top = rounded(max(sizes), 1e-5)
    recurs = np.isclose(sizes, top, rtol=1e-5).sum() >= 3
    return top if top and recurs and top == float(f"{top:.2g}") else None
