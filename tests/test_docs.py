"""The manual's code runs, page by page, and its links lead somewhere.

Python blocks and `minirl` commands run in order, with few steps. A block with a title is a file to
write, an excerpt of minirl's own file of that name, or the `output` of the block before it.
"""

import os
import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

import minirl
from minirl.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    # The suites have tests of their own. Here, their commands only have to be accepted.
    monkeypatch.setattr(pytest, "main", lambda arguments: 0)
    monkeypatch.setattr("minirl.testing.command.run_and_report", lambda *_: 0)
    names = {"__name__": "docs"}
    for language, title, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if title == "output":
            assert capsys.readouterr().out == code
        elif title.startswith(("minirl/", "conformance/", "nightly/")):
            source = (ROOT / title).read_text(encoding="utf-8")
            assert any(textwrap.indent(code, " " * width) in source for width in (0, 4, 8)), code
        elif title:
            Path(title).write_text(code, encoding="utf-8")
        elif language == "python":
            capsys.readouterr()  # what came before is not this block's output
            exec(re.sub(r"\bsteps=[\d_]+,", "steps=300,", code), names)
        elif language == "sh":
            for command in re.findall(r"^minirl (.*)", code, re.MULTILINE):
                words = shlex.split(command, comments=True)
                words += ["--steps=300", "--rollout-length=10"] if words[0] == "train" else []
                assert main(words) == 0, command


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken, broken


@pytest.mark.parametrize("name", ["algorithms", "ppo", "appo", "dqn"])
def test_the_walkthroughs_name_things_that_exist(name):
    guide = BLOCK.sub("", (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8"))
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("minirl/**/*.py"))
    for word in set(re.findall(r"`(?:[A-Z]\w+\.|run\.)?(\w+)[`(]", guide)) - {"None"}:
        assert re.search(rf"(def|class) {word}\b|\b{word} ?[:=]", source), word


def test_the_reference_is_current_and_whole():
    page = runpy.run_path(str(ROOT / "docs" / "api.py"))["page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(encoding="utf-8").rstrip(), "run: make docs"
    assert [name for name in minirl.__all__ if f"### `{name}`" not in page] == []
