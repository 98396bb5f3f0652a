"""The scoreboard of other libraries, from made-up results. `make peers` gets the real ones."""

import json
import re
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from minirl.rules.catalogue import RULES
from nightly.suite.planted import CELLS

PEERS = Path(__file__).parents[2] / "nightly" / "peers"
SCOREBOARD = runpy.run_path(str(PEERS / "scoreboard.py"))
LIBRARIES = SCOREBOARD["LIBRARIES"]
COMPLETE = {"trouble": None}


def test_each_finding_has_real_cells_and_a_script_without_minirl():
    cells = [f"{cell.rule.name} {cell.case}" for cell in CELLS.values()]
    makefile = (PEERS.parents[1] / "Makefile").read_text("utf-8")
    audits = " ".join(re.findall(r"_audits := (.*)", makefile)).split()
    cells += [f"{rule} {algorithm}" for rule in RULES for algorithm in audits]
    for name, library in LIBRARIES.items():
        scripts = {path.stem: path.read_text("utf-8") for path in (PEERS / name).glob("*.py")}
        assert {finding["script"] for finding in library["findings"]} == set(scripts)
        assert not any("minirl" in source for source in scripts.values())
        for pattern in (pattern for finding in library["findings"] for pattern in finding["cells"]):
            assert any(fnmatchcase(cell, pattern) for cell in cells), pattern


def test_a_failed_cell_links_to_its_finding_or_is_listed_as_untraced(tmp_path):
    verdicts = {
        ("shifted_discrete_actions", "ppo"): "fail",
        ("shifted_discrete_actions", "appo"): "unsupported",
        ("shifted_discrete_actions", "dqn"): "pass",
        ("reward", "ppo"): "timeout",
    }
    results = [dict(rule=rule, case=case, verdict=v) for (rule, case), v in verdicts.items()]
    for name, library in LIBRARIES.items():
        report = {"versions": {library["package"]: "9.9"}, "results": results} | COMPLETE
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
        (tmp_path / name).mkdir()
        for finding in library["findings"]:
            (tmp_path / name / f"{finding['script']}.txt").write_text("what it printed")
    audit = {"results": [dict(rule="expect_dueling", case="", verdict="fail")]} | COMPLETE
    (tmp_path / "rllib" / "c51.json").write_text(json.dumps(audit))

    page = SCOREBOARD["page"](tmp_path)
    assert "It breaks [`settings`](rules.md#settings)." in page
    assert "| Stable-Baselines3 | 9.9 | documented choice: 2, crash: 1 |" in page
    assert "It breaks [`shifted_discrete_actions`](rules.md#shifted_discrete_actions)." in page
    assert "Not traced to a fault of Stable-Baselines3:** `reward[ppo]` (timeout)." in page
    assert "```text\nwhat it printed\n```" in page


def test_no_page_is_written_from_a_run_that_ended_early(tmp_path):
    for name in LIBRARIES:
        (tmp_path / f"{name}.json").write_text(json.dumps({"trouble": "The run ended early."}))
    with pytest.raises(SystemExit, match="ended early"):
        SCOREBOARD["page"](tmp_path)
