"""The nightly gate: jobs from a file, held against a threshold and an accepted baseline."""

from minirl.nightly.cases import nightly_tests

__all__ = ["nightly_tests"]
