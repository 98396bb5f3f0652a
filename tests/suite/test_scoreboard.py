"""The scoreboard of other libraries, from made-up results. `make peers` gets the real ones."""

import json
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from nightly.suite.planted import CELLS

PEERS = Path(__file__).parents[2] / "nightly" / "peers"
SCOREBOARD = runpy.run_path(str(PEERS / "scoreboard.py"))
LIBRARIES = SCOREBOARD["LIBRARIES"]
COMPLETE = {"shortfalls": [], "checked": 1}


def test_each_finding_has_real_cells_and_a_script_without_minirl():
    cells = [f"{check.name} {case}" for check, case in CELLS.values()]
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
    results = [dict(check=check, case=case, verdict=v) for (check, case), v in verdicts.items()]
    for name, library in LIBRARIES.items():
        report = {"versions": {library["package"]: "9.9"}, "results": results} | COMPLETE
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
        (tmp_path / name).mkdir()
        for finding in library["findings"]:
            (tmp_path / name / f"{finding['script']}.txt").write_text("what it printed")

    page = SCOREBOARD["page"](tmp_path)
    assert "| Stable-Baselines3 | 9.9 | 1 | 2 | 1 |" in page
    assert "(checks.md#shifted_discrete_actions) | **1/2** [S1](#s1) |" in page
    assert "Not traced to a fault of Stable-Baselines3:** `reward[ppo]` (timeout)." in page
    assert "```text\nwhat it printed\n```" in page
    assert "### T7" not in page

    results[:] = [dict(check="audit_termination", case="dqn-3step", verdict="fail")]
    for name, library in LIBRARIES.items():
        report = {"versions": {library["package"]: "9.9"}, "results": results} | COMPLETE
        (tmp_path / f"{name}-audit.json").write_text(json.dumps(report))
    page = SCOREBOARD["page"](tmp_path, audit=True)
    assert [label for label in ("T1", "T2", "T7") if f"### {label}" in page] == ["T1", "T7"]


@pytest.mark.parametrize("trouble", [{"checked": 0}, {"shortfalls": ["The run ended early."]}])
def test_no_page_is_written_from_no_evidence(trouble, tmp_path):
    for name in LIBRARIES:
        (tmp_path / f"{name}.json").write_text(json.dumps(COMPLETE | trouble))
    with pytest.raises(SystemExit, match=r"No cell was checked|ended early"):
        SCOREBOARD["page"](tmp_path)
