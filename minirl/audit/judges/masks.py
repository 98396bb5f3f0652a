"""Action masks: in the draw, in the loss, and in exploration."""

import numpy as np

from minirl.audit.findings import Check, Result
from minirl.audit.recorder.records import HIDDEN, Site
from minirl.audit.table import Array
from minirl.audit.table.heads import Heads
from minirl.audit.table.recording import Recording
from minirl.audit.table.replayed import Replayed
from minirl.audit.table.statistics import SIGMAS, share
from minirl.rules import faults


def judge_legal_actions(recording: Recording, site: Site) -> Result:
    check = Check("legal_actions", "every action is one that its mask allows", site)
    steps = recording.steps
    if not steps.has_masks:
        return check.passed("the script makes its own masks, and the env forbids nothing")
    forbidden = np.flatnonzero(steps.forbidden(recording.actions) & recording.playing)
    if not len(forbidden):
        return check.passed()
    first, played = forbidden[0], np.flatnonzero(recording.playing)
    stale = steps.legal[
        steps.previous[forbidden], (steps.action - recording.actions.low)[forbidden, 0].astype(int)
    ]
    why = ", each legal one step earlier" if len(stale) >= 20 and stale.all() else ""
    found = f"{len(forbidden)} of {len(played)} actions were forbidden{why}"
    action = ", ".join(f"{number:g}" for number in steps.action[first])
    example = (
        f"{steps.describe(first)} had the mask {_bits(steps.legal[first])}, and took {action}."
    )
    return check.failed(faults.FORBIDDEN_ACTION, found, example)


def judge_loss_mask(heads: Heads) -> Result:
    right = "the log-probability and the entropy use the mask that acting used"
    check = Check(
        "loss_mask",
        right,
        heads.recording.site(heads.policy.layers, "log_prob", "log_softmax", "softmax"),
    )
    steps = heads.steps
    scores = heads.scores[steps.real[heads.scores.observation]]
    scores = scores[scores.trained & (steps.stepped_at[scores.observation] < scores.time)]
    acted = heads.policy.acted(scores.observation)
    in_loss, in_acting = scores.outputs > HIDDEN, acted > HIDDEN
    differs = (in_loss != in_acting).any(1) & ~np.isnan(acted).any(1)
    if share(differs) <= (0 if heads.recording.names.exact else 0.02):
        return _judge_unmasked_terms(check, heads)
    here = scores.observation
    others = {
        "no mask": np.ones_like(in_loss),
        "the mask of the step after": steps.legal[steps.next[here]],
        "the mask of the step before": steps.legal[steps.previous[here]],
    }
    matches = (name for name, mask in others.items() if share((in_loss == mask).all(1)) > 0.8)
    row = int(differs.argmax())
    example = (
        f"{steps.describe(here[row])} acted with the mask {_bits(in_acting[row])}, and was "
        f"trained with {_bits(in_loss[row])}."
    )
    return check.failed(faults.LOSS_MASK, f"the loss uses {next(matches, 'another mask')}", example)


def _judge_unmasked_terms(check: Check, heads: Heads) -> Result:
    """A forbidden action's logit gets no gradient from any term that is masked."""
    recording = heads.recording
    for update in recording.updates:
        for number, gradient in update.backward.unmasked.items():
            answer = recording.answers[number]
            masked = [
                other.output.values < HIDDEN
                for other, _ in update.derivatives
                if number in other.output.parents or other.output.parents == answer.output.parents
                if other.output.values.shape == gradient.shape
            ]
            leaks = np.abs(gradient * masked[0]) if masked else np.zeros((1, 1))
            if leaks.max() > 1e-4 * np.abs(gradient).max():
                row, action = divmod(int(leaks.argmax()), leaks.shape[1])
                example = (
                    f"{heads.steps.describe(answer.observations[row])}: action {action} was "
                    f"forbidden, and its logit got a gradient of {gradient[row, action]:.3g}."
                )
                found = "a term of the loss, such as the entropy, uses no mask"
                check = check._replace(site=answer.output.site)
                return check.failed(faults.LOSS_MASK, found, example)
    return check.passed()


def judge_even_exploration(replayed: Replayed) -> Result:
    """Among the legal actions that are not the best, none is taken more often than chance says."""
    right = "a random action is any legal one, with equal chances"
    check, steps = Check("even_exploration", right, replayed.answers[0].output.site), replayed.steps
    is_legal = replayed.recording.playing & ~steps.forbidden(replayed.recording.actions)
    # Later on, only weights may have been recorded.
    here = np.flatnonzero(is_legal & (steps.stepped_at < replayed.answers[-1].time))
    q, others = replayed.acting.latest(here, steps.stepped_at[here]), replayed.legal[here].copy()
    asked = np.flatnonzero(~np.isnan(q[:, 0]))
    others[asked, np.where(others, q, -np.inf)[asked].argmax(1)] = False
    taken = replayed.action[here, None] == np.arange(others.shape[1])
    explored = (taken & others).any(1) & (others.sum(1) > 1)
    taken, others = taken[explored], others[explored]
    if others.shape[1] < 3:
        return check.passed("there is one action besides the best")
    if len(taken) < 600:
        return check.too_few("random actions")
    legal = replayed.legal[here][explored]
    order = legal.cumsum(1)
    kinds = {
        f"action {a}": others & (np.arange(others.shape[1]) == a) for a in range(others.shape[1])
    }
    kinds["the first legal action"] = others & (order == 1)
    kinds["the last legal action"] = others & (order == order[:, -1:])
    kinds["an action just after a forbidden one"] = others & ~np.roll(legal, 1, 1)

    def excess(name: str) -> float:
        chances = kinds[name].sum(1) / others.sum(1)
        deviation = np.sqrt((chances * (1 - chances)).sum() + 1)
        return float(((taken & kinds[name]).sum() - chances.sum()) / deviation)

    worst = max(kinds, key=lambda name: abs(excess(name)))
    if abs(excess(worst)) < SIGMAS:
        is_suspect = abs(excess(worst)) > SIGMAS / 2
        return check.too_few("random actions") if is_suspect else check.passed()
    due = (kinds[worst].sum(1) / others.sum(1)).sum()
    count = (taken & kinds[worst]).sum()
    example = f"of {len(taken)} random actions, {count} were that, and not about {due:.0f}."
    found = f"{worst} is taken too {'often' if excess(worst) > 0 else 'seldom'}"
    return check.failed(faults.UNEVEN_EXPLORATION, found, example)


def _bits(mask: Array) -> str:
    return str(mask.astype(int).tolist())
