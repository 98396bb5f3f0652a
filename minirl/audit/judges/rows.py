"""Which rows are trained on, and how often."""

from collections.abc import Iterator, Sequence

import numpy as np

from minirl.audit.findings import Finding, Result, Setting, passed, too_few, unread
from minirl.audit.judges.fitting import roundest
from minirl.audit.judges.surrogate import Played
from minirl.audit.table import Array
from minirl.audit.table.errors import Errors
from minirl.audit.table.recording import Recording
from minirl.audit.table.scores import Scores

EVENLY = "each epoch uses each step of the latest rollout once"
SHUFFLE = "Shuffle all of the rollout's indices, and go through them in slices."
RESET_ROW = (
    "the reset between two episodes is trained on as a step",
    "Gymnasium's vector envs, from 1.0 on, spend the step after an ending on the reset and ignore "
    "its action. Mask that row out of every loss, or use `AutoresetMode.SAME_STEP`.",
)
NO_RESET = (
    "the script plays on after a termination",
    "Reset the env as soon as it terminates. If yours never does, list this rule with --known.",
)


def judge_real_rows(recording: Recording, tables: Sequence[Errors | Scores]) -> Result:
    rule, steps = "real_rows", recording.steps
    trained = np.unique(np.concatenate([table.observation[table.trained] for table in tables]))
    finals = trained[steps.final[trained]]
    expected = "only observations that an action was really taken from get a gradient"
    if len(finals) <= (0 if recording.names.exact else 2 + 0.005 * len(trained)):
        ended = np.count_nonzero(steps.final & (steps.shown_at < tables[0].time[-1]))
        return passed(rule, expected, expected) if ended >= 20 else too_few(rule, "endings")
    ending = steps.previous[finals[0]]
    diagnosis, fix = NO_RESET if steps.next[finals[0]] >= 0 else RESET_ROW
    return Result(
        rule,
        "fail",
        expected,
        f"{len(finals)} of the {len(trained)} observations that got one were an episode's final one",
        diagnosis,
        f"{steps.describe(ending)} ended its episode. The observation that it led to got a "
        "gradient, though no action can be taken there.",
        fix,
        recording.site(()),
    )


def judge_row_use(played: Played) -> Iterator[Finding]:
    scores, steps = played.all, played.steps
    playing = steps.real & np.isin(steps.env, steps.env[played.scores.observation])
    rounds = [scores[scores.round == number] for number in np.unique(scores.round)]
    lengths = [len(np.unique(visits.time)) for visits in rounds]
    since, epochs, judged = -1, [], 0
    for visits in rounds:
        began = visits.round_began[0]
        fresh = np.flatnonzero(playing & (steps.stepped_at > since) & (steps.stepped_at < began))
        since = began
        unused = np.setdiff1d(fresh, scores.observation)
        if not np.isin(steps.episode[unused], steps.episode[visits.observation]).any():
            fresh = np.setdiff1d(fresh, unused)  # whole episodes, which the script may evaluate on
        if (visits.observation < 0).mean() > 0.2:
            continue
        passes = _epochs(visits)
        epochs.append(len(passes))
        problem = _problem(
            played, visits, passes, fresh, stops_early=len(set(lengths)) > 1 or len(rounds) < 2
        )
        judged += 1
        if problem:
            observed, diagnosis, observation, fix = problem
            uses = np.count_nonzero(visits.observation == observation)
            example = f"{steps.describe(observation)} was in {uses} of a round's {len(np.unique(visits.time))} updates."
            site = played.recording.site(())
            yield Result("row_use", "fail", EVENLY, observed, diagnosis, example, fix, site)
            return
    if not judged:
        yield unread(
            "row_use", "too many rows had no name", "Switch off the observation normaliser."
        )
        return
    yield passed("row_use", EVENLY, EVENLY)
    yield Setting("epochs", max(epochs))
    yield Setting("minibatch_size", int(scores.batch_size().max()))
    yield from _read_kl_stop(played, rounds, lengths)


def _epochs(visits: Scores) -> list[list[Array]]:
    """The rows of each update, cut where one of them recurs."""
    passes: list[list[Array]] = [[]]
    seen: set[int] = set()
    for time in np.unique(visits.time):
        rows = np.flatnonzero(visits.time == time)
        named = set(visits.observation[rows].tolist()) - {-1}
        if seen & named:
            passes.append([])
            seen = set()
        passes[-1].append(rows)
        seen |= named
    return passes


def _problem(
    played: Played, visits: Scores, passes: list[list[Array]], fresh: Array, stops_early: bool
) -> tuple[str, str, int, str] | None:
    """What was observed, its diagnosis, a step that shows it, and the fix."""
    steps, here = played.steps, visits.observation
    noise = 0 if played.recording.names.exact else 3 + 0.02 * len(fresh)
    earlier = played.all.observation[played.all.round < visits.round[0]]
    stale = np.intersect1d(here[steps.real[here]], earlier)
    if len(stale) > max(noise, 0.2 * len(fresh)):
        observed = f"{len(stale)} steps of an earlier rollout were used again"
        return (
            observed,
            "old rollouts are trained on",
            stale[0],
            "Empty the buffer after each round.",
        )
    batch = visits.batch_size().max()
    for number, updates in enumerate(passes, start=1):
        for rows in updates:
            named, counts = np.unique(here[rows][steps.real[here[rows]]], return_counts=True)
            if (counts > 1).sum() > noise:
                observed = "a minibatch holds the same step twice"
                return observed, "steps are drawn with replacement", named[counts.argmax()], SHUFFLE
        used = here[np.concatenate(updates)]
        missing = np.setdiff1d(fresh, used)
        short_last = batch - 1 if len(updates) > 1 else 0.5 * batch
        is_cut = number == len(passes) and (stops_early or number > 1)
        if len(missing) > short_last + np.count_nonzero(used < 0) + noise and not is_cut:
            observed = f"an epoch left out {len(missing)} of the rollout's {len(fresh)} steps"
            return observed, "some steps are used less than others", missing[-1], SHUFFLE
    return None


def _read_kl_stop(played: Played, rounds: list[Scores], lengths: list[int]) -> Iterator[Setting]:
    """Rounds of one size but of several lengths were stopped early."""
    sizes = {int(visits.batch_size().max()) for visits in rounds}
    if played.steps.shown_at[:-1].max() < rounds[-1].time[-1]:  # the audit may have cut it short
        rounds, lengths = rounds[:-1], lengths[:-1]
    if len(set(lengths)) == 1 or len(sizes) > 1 or len(rounds) < 2:
        yield Setting("kl_stop", None, "no round was seen to stop early")
        return
    scores, log_prob = played.scores, played.family.log_prob
    actions = played.drawn(scores.observation)
    log_ratios = log_prob(scores.parameters, actions) - log_prob(played.acted, actions)
    times, update = np.unique(scores.time, return_inverse=True)
    kl = np.bincount(update, np.expm1(log_ratios) - log_ratios) / np.bincount(update)
    last = np.isin(times, [visits.time[-1] for visits in rounds])
    short = np.isin(
        times, [v.time[-1] for v, n in zip(rounds, lengths, strict=True) if n < max(lengths)]
    )
    epoch_ends = [v.time[updates[-1][0]] for v in rounds for updates in _epochs(v)]
    for tested in np.ones(len(times), bool), np.isin(times, epoch_ends):
        low, high = kl[tested & ~last].max(initial=0), kl[short].min(initial=np.inf)
        if low < high < np.inf:
            yield Setting("kl_stop", roundest(low, high), bounds=(low, high))
            return
    went_on = kl[~last].max(initial=0)
    note = "rounds stop early, on a KL that no update shows"
    yield Setting("kl_stop", float(f"{went_on:.2g}"), note, (went_on, np.inf))
