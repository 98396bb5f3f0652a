"""Arranges the recorder's records as arrays. It says what happened, and judges nothing.

An *observation* is a number that indexes `Steps`. It stands for the step that was taken from it
too. A *time* is a record's place in the recording. -1 stands for "none" or "unknown".
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
