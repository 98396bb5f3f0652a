"""How a network and a loss are built: bounds on values, rows that mix, and sums over a batch."""

import re
from collections.abc import Iterator

from minirl.audit.findings import Check, Result
from minirl.audit.judges import obstacles
from minirl.audit.table.heads import Heads
from minirl.audit.table.roles import Roles
from minirl.rules import faults

RANGE = Check("value_range", "the last layer is linear, and nothing follows it")
BOUNDS = {"tanh": "lie between -1 and 1", "sigmoid": "lie between 0 and 1", "elu": "stay above -1"}
BOUNDS |= dict.fromkeys(["relu", "softplus"], "stay above 0")
ERRORS = {"mse_loss", "smooth_l1_loss", "huber_loss", "pow", "square"}
LOGARITHMS = {"log", "log_prob", "log_softmax", "cross_entropy", "nll_loss", "entropy"}


def judge_networks(roles: Roles) -> Iterator[Result]:
    yield _judge_range(roles) if roles.value else RANGE.passed("there is no critic")
    if not roles.recording.world.has_memory:
        yield _judge_rows(roles)
    yield _judge_sums(roles)


def _judge_rows(roles: Roles) -> Result:
    remarks = roles.recording.world.remarks
    check = Check("row_independence", "each row's output depends on that row alone")
    # Batch norm is sound where acting uses its running statistics.
    if (mixed := remarks.get("mixed rows")) and "running statistics" not in remarks:
        shown = f"in a batch of {mixed.text}, the first row's output changes with the others."
        found = "a row's output depends on the rest of its batch"
        return check._replace(site=mixed.site).failed(faults.MIXED_ROWS, found, shown)
    if mixed or "lone rows" in remarks:
        return check.passed()
    if all(len(answer.observations) == 1 for answer in roles.trained):
        return check.passed("the network is given one row at a time")
    return check.unread(obstacles.UNTRIED_ROWS)


def _judge_sums(roles: Roles) -> Result:
    check = Check("term_weights", "all terms are means over the batch, or all are sums")
    if total := roles.recording.world.remarks.get("total"):
        shown = "with twice the rows in a batch, the summed term would weigh twice as much."
        return check._replace(site=total.site).failed(faults.SUM_BESIDE_MEAN, total.text, shown)
    return check.passed() if roles.recording.operations else check.unread(obstacles.LOST_TRAIL)


def _judge_range(roles: Roles) -> Result:
    assert roles.value
    output = roles.value.output
    if not (bound := re.match(f"({'|'.join(BOUNDS)})\\(", output.path)):
        return RANGE.passed()
    shown = f"its values must {BOUNDS[bound[1]]}, whatever the returns are."
    check = RANGE._replace(site=output.site)
    return check.failed(faults.BOUNDED_VALUES, f"value = {bound[1]}(the last layer)", shown)


def find_softmax_of_values(roles: Roles) -> Result | None:
    """Such Q-values look like a policy. But their loss is an error, and takes no logarithm."""
    names = {operation.name for operation in roles.recording.operations}
    if roles.value or not roles.choices or names & LOGARITHMS or not names & ERRORS:
        return None
    scores = Heads(roles, "replay").policy.scores()
    if scores is None or not scores.replays():
        return None
    shown = "a row's Q-values must add up to 1, whatever the returns are."
    check = RANGE._replace(site=roles.policies[0].output.site)
    return check.failed(faults.BOUNDED_VALUES, "Q = softmax(the last layer)", shown)
