"""Padding is known by its zeros, which a normaliser also makes of its first observation."""

from types import SimpleNamespace

import numpy as np
import pytest

from minirl.audit.judges.padding import judge_padding


@pytest.mark.parametrize(
    ("normalized", "trained", "verdict"),
    [(False, 0, "pass"), (False, 1, "fail"), (True, 1, "pass"), (True, 2, "fail")],
)
def test_only_behind_a_normaliser_may_one_row_of_zeros_be_trained(normalized, trained, verdict):
    answer = SimpleNamespace(padding=np.ones(6, bool))
    derivative = SimpleNamespace(gradient=(np.arange(6.0) < trained)[:, None] * 0.5)
    recording = SimpleNamespace(
        updates=[SimpleNamespace(derivatives=[(answer, derivative)])] * 3,
        names=SimpleNamespace(exact=not normalized),
        world=SimpleNamespace(lost_memories=True),
        site=lambda layers: None,
    )
    assert judge_padding(recording).verdict == verdict
