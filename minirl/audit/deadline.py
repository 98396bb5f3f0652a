"""The time at which judging must stop, however far it has come."""

import math
import time
from contextvars import ContextVar

DEADLINE = ContextVar("deadline", default=math.inf)  # by `time.monotonic`


class OutOfTime(BaseException):
    """No `except Exception` around a paper's code may swallow it."""


def require_time() -> None:
    if time.monotonic() > DEADLINE.get():
        raise OutOfTime
