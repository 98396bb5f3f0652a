"""How misses become a verdict."""

import pytest

from minirl.rules import faults
from minirl.testing.verdicts import Finding, Miss, weigh

NO_DISCOUNT, NO_FUTURE = faults.NO_DISCOUNT, faults.CUT_OFF


def miss(error, *named, final=False):
    return Miss(Finding({"V": 0.0}, {"V": error}, 0.1, faults=named), final)


@pytest.mark.parametrize(
    ("misses", "verdict"),
    [
        ([miss(1, final=True)], "fail"),
        ([miss(1, NO_FUTURE)], None),
        ([miss(1, NO_FUTURE), miss(1, NO_FUTURE)], "fail"),
        ([miss(1, NO_FUTURE), miss(2, NO_DISCOUNT)], None),
        ([miss(1), miss(1)], "fail"),
        ([miss(1), miss(0.9)], None),
        ([miss(0.2), miss(0.2)], None),
        ([miss(0.2), miss(0.2), miss(0.2)], "fail"),
        ([miss(1), miss(2), miss(9)], "fail"),
        ([miss(1), miss(0.5), miss(0.2)], "unread"),
        ([miss(4), miss(2), miss(1, NO_FUTURE)], "fail"),
    ],
)
def test_weighing(misses, verdict):
    assert weigh(misses, attempts=3) == verdict
