"""The suite's pages are current, and their code does what they say."""

import re
from dataclasses import fields
from pathlib import Path

from minirl.testing import Case, Task
from minirl.testing.checks import all_checks
from minirl.testing.reports import catalogue
from minirl.testing.views import AdapterViews, AgentViews
from tests.suite.running import minirl_check

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "your-trainer.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', GUIDE, re.DOTALL))


def test_the_page_of_checks_is_current():
    page = (DOCS / "checks.md").read_text(encoding="utf-8")
    stale = page.rstrip() != catalogue.as_markdown(all_checks())
    assert not stale, "run: make docs"


def test_the_guide_names_the_whole_protocol():
    names = [field.name for kind in (Case, Task) for field in fields(kind)]
    names += [name for kind in (AgentViews, AdapterViews) for name in dir(kind) if name[0] != "_"]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", GUIDE)] == []


def test_the_tutorial_leads_through_two_diagnoses_and_two_fixes_to_a_pass(tmp_path):
    assert len(BLOCKS["my_adapter.py"].splitlines()) <= 30
    for name in ("my_adapter.py", "known.txt"):
        (tmp_path / name).write_text(BLOCKS[name])
    script = BLOCKS["my_ppo.py"]
    for step, check in {"first": "autoreset", "second": "truncation"}.items():
        (tmp_path / "my_ppo.py").write_text(script)
        outcome = minirl_check(tmp_path, "my_adapter.py", "-k", f"test_{check}[ppo]")
        for line in BLOCKS[f"{step} diagnosis"].splitlines():
            assert line in outcome.output
        old, new = (line[1:] for line in BLOCKS[f"{step} fix"].splitlines())
        script = script.replace(old, new)
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    for line in readme.partition('title="diagnosis"')[2].partition("```")[0].splitlines():
        assert line.startswith("  observed") or line in outcome.output  # its digits may differ
    (tmp_path / "my_ppo.py").write_text(script)
    outcome = minirl_check(tmp_path, "my_adapter.py", "--quick", "--known", "known.txt")
    assert outcome.code == 0, outcome.output
    assert set(outcome.verdicts.values()) == {"pass"}
