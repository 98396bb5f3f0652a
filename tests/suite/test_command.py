"""`minirl check` and the pytest plugin from end to end, on a tabular learner and broken copies."""

import shlex
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from minirl.testing import command
from minirl.testing.checks import all_checks
from minirl.testing.suites import suite_path
from tests.suite.running import minirl_check, python

TWO_CELLS = "-k", "test_discount[dqn] or test_truncation[dqn]"
MERGES_END_FLAGS = "def is_over(terminated, truncated): return terminated or truncated"


def test_a_correct_learner_passes_whatever_project_it_is_run_in(tmp_path, adapter):
    (tmp_path / "conftest.py").write_text("raise SystemExit('the wrong conftest')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    outcome = minirl_check(
        tmp_path, adapter("print('chatter')"), *TWO_CELLS, "--junitxml", "j.xml", "-n2"
    )
    assert outcome.code == 0, outcome.output
    assert outcome.verdicts == {"discount[dqn]": "pass", "truncation[dqn]": "pass"}
    assert outcome.cells["truncation[dqn]"]["expected"] == pytest.approx({"Q(A)": 1, "Q(B)": 2})
    assert "gymnasium" in outcome.report["versions"]
    assert "cells: 2 on cpu" in outcome.output
    assert "chatter" not in outcome.output
    assert len(ElementTree.parse(tmp_path / "j.xml").findall(".//testcase")) == 2


def test_a_fault_is_named_and_its_rerun_command_repeats_it(tmp_path, adapter):
    outcome = minirl_check(
        tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--seed", "3", "-n", "2"
    )
    assert outcome.code == 1
    assert outcome.verdicts == {"discount[dqn]": "pass", "truncation[dqn]": "fail"}
    failure = outcome.cells["truncation[dqn]"]
    assert (failure["diagnosis"], failure["attempts"]) == ("truncation treated as termination", 2)
    assert failure["diagnosis"] in outcome.output
    assert failure["rerun"] in outcome.output
    assert outcome.output.index(failure["diagnosis"]) < outcome.output.index("discount")
    assert next(iter(outcome.report)) == "causes"
    assert [cause["cells"] for cause in outcome.report["causes"]] == [["truncation[dqn]"]]
    again = minirl_check(tmp_path, *shlex.split(failure["rerun"])[2:])
    assert [cell["observed"] for cell in again.cells.values()] == [failure["observed"]]


def test_an_unknown_fault_is_not_guessed_at(tmp_path, adapter):
    addition = "Agent.q_values = lambda self, history: self.table[history[-1].tobytes()] + 7"
    outcome = minirl_check(tmp_path, adapter(addition), "-k", "test_truncation[dqn]")
    failure = outcome.cells["truncation[dqn]"]
    assert (failure["verdict"], failure["diagnosis"]) == ("fail", "no known fault matches")


@pytest.mark.parametrize(("slowness", "verdict"), [(100, "pass"), (600, "inconclusive")])
def test_a_slow_learner_gets_more_steps(tmp_path, adapter, slowness, verdict):
    addition = f"""
        learn = train
        def train(task):
            agent, lag = learn(task), {slowness} * 2 / task.steps
            agent.table = {{key: values + lag + 0.02 for key, values in agent.table.items()}}
            return agent
    """
    outcome = minirl_check(tmp_path, adapter(addition), "-k", "test_reward[dqn]")
    cell = outcome.cells["reward[dqn]"]
    assert cell["verdict"] == verdict
    assert cell["attempts"] > 1


FIRST_TRAINING_ONLY = """
    import os, pathlib, subprocess, sys, time
    learn = train
    def train(task):
        if not os.path.exists("pids"):
            pathlib.Path("pids").write_text(str(os.getpid()))
            {}
        return learn(task)
"""
WITH_A_CHILD = (
    "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']); "
    "pathlib.Path('pids').write_text(f'{os.getpid()} {child.pid}'); "
)


@pytest.mark.parametrize(
    ("accident", "verdict", "words"),
    [
        ("raise KeyError('lost')", "crash", "train() raised KeyError: 'lost'"),
        ("sys.exit(3)", "crash", "train() raised SystemExit"),
        (WITH_A_CHILD + "print('last words', flush=True); os._exit(9)", "crash", "last words"),
        (WITH_A_CHILD + "time.sleep(600)", "timeout", "did not return within 8 s"),
    ],
    ids=["raises", "exits", "dies", "hangs"],
)
def test_an_accident_costs_one_case(tmp_path, adapter, accident, verdict, words):
    broken = adapter(FIRST_TRAINING_ONLY.format(accident))
    outcome = minirl_check(tmp_path, broken, *TWO_CELLS, "--case-timeout", "8")
    assert outcome.code == 1
    assert outcome.verdicts == {"discount[dqn]": verdict, "truncation[dqn]": "pass"}
    assert words in outcome.output
    running = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    assert running.isdisjoint(map(int, (tmp_path / "pids").read_text().split()))


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("del Agent.q_values", "it must provide an agent with q_values(history)"),
        ("Agent.q_values = lambda *_: [[1, 2]]", "returned shape (1, 2), not shape (2,)"),
        ("Agent.q_values = lambda *_: None", "returned None, not numbers"),
        ("Agent.q_values = lambda *_: [np.nan, 0]", "not finite numbers"),
        ("extras = {'watching'}", "`extras` has {'watching'}"),
        ("fixed = {'rate': 1}", "`fixed` has {'rate'}"),
        ("fixed = ['lr']", "`fixed` must be a dict"),
        ("del train", "it must provide train(task)"),
        ("import no_such_library", "importing it raised ModuleNotFoundError"),
    ],
)
def test_a_wrong_adapter_is_told_what_was_expected(tmp_path, adapter, addition, words):
    outcome = minirl_check(tmp_path, adapter(addition), *TWO_CELLS)
    assert outcome.code == 1
    assert set(outcome.verdicts.values()) == {"crash"}
    assert words in outcome.cells["discount[dqn]"]["diagnosis"]


def test_an_answer_that_a_check_cannot_read_is_a_crash(tmp_path, adapter):
    outcome = minirl_check(
        tmp_path, adapter("Agent.act = lambda *_: 'left'"), "-k", "test_delayed_reward[dqn]"
    )
    cell = outcome.cells["delayed_reward[dqn]"]
    assert cell["verdict"] == "crash"
    assert "could not read what the adapter gave it" in cell["diagnosis"]


def test_text_from_an_adapter_stays_text(tmp_path, adapter):
    text = "[bold]:smile:[/x] <script>alert(1)</script>"
    addition = f"def unsupported(case): return {text!r} if case.masked else 1 / int({text!r})"
    outcome = minirl_check(tmp_path, adapter(addition), "-k", "test_reward", "--html", "out/r.html")
    assert f"unsupported (3): {text}" in outcome.output
    page = (tmp_path / "out" / "r.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_the_page_pictures_a_wrong_number(tmp_path, adapter):
    minirl_check(tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--html", "r.html")
    picture = (tmp_path / "r.html").read_text(encoding="utf-8").split('class="picture"')[1]
    assert '<tr class="known"><th>truncation treated as termination' in picture


def test_known_failures_are_the_callers_own(tmp_path, adapter):
    lines = "# ours\r\n\r\ntrunc* dqn*  # one done flag\r\ndiscount *\r\n"
    (tmp_path / "known.txt").write_bytes(lines.encode("utf-8-sig"))
    outcome = minirl_check(tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--known", "known.txt")
    assert outcome.code == 0
    assert outcome.verdicts == {"discount[dqn]": "pass", "truncation[dqn]": "known"}
    assert outcome.cells["truncation[dqn]"]["known"] == "one done flag"
    assert "listed as known, but passes: discount[dqn]" in outcome.output


def test_a_run_in_which_nothing_passes_fails_and_ppo_is_not_appo(tmp_path, adapter):
    outcome = minirl_check(tmp_path, adapter(), "-k", "ppo", "--quick")
    assert outcome.code == 1
    assert "Nothing passed" in outcome.output
    quick = {
        f"{c.name}[{case}]" for c in all_checks() for case in c.quick if case.algorithm == "ppo"
    }
    assert set(outcome.cells) == quick


def test_a_selection_of_nothing_fails(tmp_path, adapter):
    outcome = minirl_check(tmp_path, adapter(), "-k", "no_such_check")
    assert outcome.code != 0
    assert "No check matches" in outcome.output


def test_the_device_reaches_the_task(tmp_path, adapter):
    addition = "def train(task): raise RuntimeError(task.device)"
    outcome = minirl_check(tmp_path, adapter(addition), *TWO_CELLS, "--device", "cuda")
    assert outcome.cells["discount[dqn]"]["diagnosis"] == "train() raised RuntimeError: cuda"


def test_plain_pytest_runs_the_suite_and_leaves_other_tests_alone(tmp_path, adapter):
    (tmp_path / "test_own.py").write_text("def test_discount_of_my_own(): pass")
    outcome = python(
        tmp_path,
        *["-m", "pytest", "-c", suite_path("conformance") / "pytest.ini", "test_own.py"],
        *[suite_path("conformance"), f"--adapter={adapter()}", "--json=report.json", "--quick"],
        *["-k", "test_discount"],
    )
    assert outcome.code == 0, outcome.output
    assert outcome.verdicts == {"discount[dqn]": "pass"}
    assert "2 passed" in outcome.output


def test_the_kit_and_the_checks_import_no_torch(tmp_path):
    code = "from minirl.testing import command, plugin; command.main(['--list'])"
    outcome = python(tmp_path, "-c", f"{code}; import sys; sys.exit('torch' in sys.modules)")
    assert outcome.code == 0, outcome.output
    assert "- truncation treated as termination: V(A) = 0  V(B) = 1" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "known", "words"),
    [
        ("sb4", "", "no adapter called 'sb4'"),
        ("missing.py", "", "does not exist"),
        ("--seed -1", "", "--seed must be from 0"),
        ("--require -1", "", "--require must be 0 or more"),
        ("--workers 0", "", "--workers must be 1 or more"),
        ("--case-timeout 0", "", "--case-timeout must be above 0"),
        ("--json .", "", "is a folder, and a file is needed"),
        ("--json known.txt/r.json", "", "Choose another path"),
        ("--list --json r.json", "", "--json would do nothing"),
        ("--known missing.txt", "", "Cannot read the known failures"),
        ("--known known.txt", "truncation", "known.txt:1: write `CHECK CASE"),
        ("--known known.txt", "\ntruncaton ppo", "known.txt:2: `truncaton ppo` matches nothing"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, monkeypatch, capsys, arguments, known, words):
    monkeypatch.chdir(tmp_path)
    Path("known.txt").write_text(known)
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
    assert words in capsys.readouterr().err


def test_a_new_adapter_loads_and_says_what_to_fill_in(tmp_path):
    path = tmp_path / "fresh.py"
    assert command.new_adapter([str(path)]) == 0
    outcome = minirl_check(tmp_path, path, "-k", "test_reward[ppo]")
    assert "call your trainer here" in outcome.cells["reward[ppo]"]["diagnosis"]
    path.write_text("my own work")
    with pytest.raises(SystemExit, match="2"):
        command.new_adapter([str(path)])
    assert path.read_text() == "my own work"


def test_quick_gives_work_to_an_adapter_that_has_no_quick_case(tmp_path):
    (tmp_path / "mine.py").write_text("""
from minirl.testing import Case, Unsupported
def unsupported(case):
    return None if case == Case("ppo", masked=True, recurrent=True) else "another case"
def train(task):
    raise Unsupported(f"it was given {task.case}")
""")
    cells = minirl_check(tmp_path, "mine.py", "--quick", "-k", "mask_in_training").report["results"]
    given = [(c["case"], c["diagnosis"]) for c in cells if c["diagnosis"] != "another case"]
    assert given == [("ppo-masked-recurrent", "it was given ppo-masked-recurrent")]
