"""The manual's page on checking is whole, and its code does what it says."""

import re
from dataclasses import fields
from pathlib import Path

from minirl.testing import Case, Task
from minirl.testing.views import AdapterViews, AgentViews
from tests.suite.running import minirl_check, python

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "checking.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r'```\w+ title="(.*?)"\n(.*?)```', GUIDE, re.DOTALL))


def test_the_guide_names_the_whole_protocol():
    names = [field.name for kind in (Case, Task) for field in fields(kind)]
    names += [name for kind in (AgentViews, AdapterViews) for name in dir(kind) if name[0] != "_"]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", GUIDE)] == []


def test_the_tutorial_leads_through_two_causes_and_two_fixes_to_a_pass(tmp_path):
    assert len(BLOCKS["my_adapter.py"].splitlines()) <= 30
    for name in "my_ppo.py", "my_adapter.py", "test_my_ppo.py", "known.txt":
        (tmp_path / name).write_text(BLOCKS[name])

    def apply(fix):
        old, new = (line[1:] for line in BLOCKS[fix].splitlines())
        script = tmp_path / "my_ppo.py"
        script.write_text(script.read_text().replace(old, new))

    cells = "-k", "values", "--known", "known.txt"
    outcome = minirl_check(tmp_path, "my_adapter.py", "--quick", "--evidence=auto", *cells)
    assert len(outcome.report["causes"]) == 2
    assert BLOCKS["causes"] in outcome.output

    apply("first fix")
    outcome = minirl_check(tmp_path, "my_adapter.py", "-k", "test_time_limit[ppo]")
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    for line in readme.partition('title="diagnosis"')[2].partition("```")[0].splitlines():
        assert line.startswith("  found") or line in outcome.output  # its digits may differ

    apply("second fix")
    outcome = python(tmp_path, "-m", "pytest", "test_my_ppo.py")
    assert outcome.code == 0, outcome.output
