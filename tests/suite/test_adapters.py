"""SB3 as the control, and a user's edited copy of an algorithm file."""

from pathlib import Path

import pytest

import minirl
from nightly.suite.planted import HERE
from tests.helpers import nightly
from tests.suite.running import minirl_check


@pytest.mark.parametrize(
    "cells", ["values or actions or masks or test_n_step_length", nightly("test_")]
)
def test_sb3_fails_only_where_it_is_wrong(cells, tmp_path):
    known = HERE / "sb3_known.txt"
    outcome = minirl_check(tmp_path, "sb3", "--quick", "--known", known, "-k", cells)
    assert outcome.code == 0, outcome.output
    assert (
        outcome.cells["shifted_discrete_actions[ppo]"]["diagnosis"] == "Discrete.start is ignored"
    )
    passed = {cell["case"] for cell in outcome.cells.values() if cell["verdict"] == "pass"}
    assert passed == {"ppo", "ppo-masked", "ppo-recurrent", "dqn", "dqn-3step"}


@pytest.mark.parametrize("algorithm", ["ppo", "appo", "dqn"])
def test_an_edited_copy_is_checked_without_an_adapter(tmp_path, algorithm):
    source = Path(minirl.__file__).with_name(f"{algorithm}.py").read_text(encoding="utf-8")
    edited = source.replace("(terminated.bool(), 0", "(terminated | truncated, 0")
    assert edited != source
    (tmp_path / "mine.py").write_text(edited, encoding="utf-8")
    cells = [
        f"test_{check}[{a}]" for check in ("reward", "time_limit") for a in ("ppo", "appo", "dqn")
    ]
    outcome = minirl_check(tmp_path, "mine.py", "-k", " or ".join(cells))
    assert outcome.verdicts == {f"reward[{algorithm}]": "pass", f"time_limit[{algorithm}]": "fail"}
    assert "truncation treated as termination" in outcome.output
