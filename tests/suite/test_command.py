"""`minirl check` and the pytest plugin from end to end, on a tabular learner and broken copies."""

import re
import shlex
from xml.etree import ElementTree

import psutil
import pytest

from minirl.testing import command
from minirl.testing.checks import all_checks
from minirl.testing.suites import suite_path
from tests.suite.running import minirl_check, python

TWO_CELLS = "-k", "test_discount[dqn] or test_time_limit[dqn]"
MERGES_END_FLAGS = "def is_over(terminated, truncated): return terminated or truncated"


def test_a_correct_learner_passes(tmp_path, adapter):
    outcome = minirl_check(
        tmp_path, adapter("print('chatter')"), *TWO_CELLS, "--junitxml", "j.xml", "-n2"
    )
    assert outcome.code == 0, outcome.output
    assert outcome.verdicts == {"discount[dqn]": "pass", "time_limit[dqn]": "pass"}
    assert outcome.cells["time_limit[dqn]"]["expected"] == pytest.approx({"Q(A)": 1, "Q(B)": 2})
    assert "gymnasium" in outcome.report["versions"]
    assert "2 of 2 cells were judged, with seed 0, 2 on cpu" in outcome.output
    assert "chatter" not in outcome.output
    assert len(ElementTree.parse(tmp_path / "j.xml").findall(".//testcase")) == 2


def test_a_fault_is_named_and_its_rerun_command_repeats_it(tmp_path, adapter):
    outcome = minirl_check(
        tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--seed", "3", "-n", "2"
    )
    assert outcome.code == 1
    assert outcome.verdicts == {"discount[dqn]": "pass", "time_limit[dqn]": "fail"}
    failure = outcome.cells["time_limit[dqn]"]
    assert (failure["diagnosis"], failure["attempts"]) == ("truncation treated as termination", 2)
    assert failure["diagnosis"] in outcome.output
    assert failure["rerun"] in outcome.output
    assert outcome.output.index(failure["diagnosis"]) < outcome.output.index("discount")
    assert next(iter(outcome.report)) == "causes"
    assert [cause["cells"] for cause in outcome.report["causes"]] == [["time_limit[dqn]"]]
    again = minirl_check(tmp_path, *shlex.split(failure["rerun"])[2:])
    assert [cell["observed"] for cell in again.cells.values()] == [failure["observed"]]


def test_an_unknown_fault_is_not_guessed_at(tmp_path, adapter):
    addition = "Agent.q_values = lambda self, history: self.table[history[-1].tobytes()] + 7"
    outcome = minirl_check(tmp_path, adapter(addition), "-k", "test_time_limit[dqn]")
    failure = outcome.cells["time_limit[dqn]"]
    assert (failure["verdict"], failure["diagnosis"]) == ("fail", "no known fault matches")


@pytest.mark.parametrize(
    ("lag", "verdict"),
    [
        ("200 / task.steps", "pass"),
        ("1200 / task.steps", "unread"),
        ("200 / task.replay_capacity", "pass"),
    ],
)
def test_a_slow_learner_gets_more_steps(tmp_path, adapter, lag, verdict):
    addition = f"""
        learn = train
        def train(task):
            agent, lag = learn(task), {lag}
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
    outcome = minirl_check(tmp_path, broken, *TWO_CELLS, "--max-seconds", "8")
    assert outcome.code == 3
    assert outcome.verdicts == {"time_limit[dqn]": verdict, "discount[dqn]": "pass"}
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
    ],
)
def test_a_wrong_adapter_is_told_what_was_expected(tmp_path, adapter, addition, words):
    outcome = minirl_check(tmp_path, adapter(addition), *TWO_CELLS)
    assert outcome.code == 3
    assert set(outcome.verdicts.values()) == {"crash"}
    assert [words in cause["diagnosis"] for cause in outcome.report["causes"]] == [True]


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("del train", "it must provide train(task)"),
        ("import no_such_library", "importing it raised ModuleNotFoundError"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_ends_the_run(tmp_path, adapter, addition, words):
    outcome = minirl_check(tmp_path, adapter(addition), "--evidence=auto")
    assert (outcome.code, outcome.cells) == (3, {})
    assert words in outcome.report["trouble"]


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
    assert f"reward[dqn-masked]): {text}" in outcome.output
    page = (tmp_path / "out" / "r.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_the_page_pictures_a_wrong_number(tmp_path, adapter):
    minirl_check(tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--html", "r.html")
    picture = (tmp_path / "r.html").read_text(encoding="utf-8").split('class="picture"')[1]
    assert '<tr class="known"><th>truncation treated as termination' in picture


def test_known_failures_are_the_callers_own(tmp_path, adapter):
    lines = "# ours\r\n\r\ntime_* dqn*  # one done flag\r\ndiscount *\r\n"
    (tmp_path / "known.txt").write_bytes(lines.encode("utf-8-sig"))
    outcome = minirl_check(tmp_path, adapter(MERGES_END_FLAGS), *TWO_CELLS, "--known", "known.txt")
    assert outcome.code == 0
    assert outcome.verdicts == {"discount[dqn]": "pass", "time_limit[dqn]": "known"}
    assert outcome.cells["time_limit[dqn]"]["known"] == "one done flag"
    assert "listed as known, but passes (discount[dqn])" in outcome.output


def test_a_run_in_which_nothing_passes_fails_and_ppo_is_not_appo(tmp_path, adapter):
    outcome = minirl_check(tmp_path, adapter(), "-k", "ppo", "--quick")
    assert outcome.code == 3
    assert "Nothing passed" in outcome.output
    quick = {
        f"{c.rule}[{case}]" for c in all_checks() for case in c.quick if case.algorithm == "ppo"
    }
    assert set(outcome.cells) == quick


def test_a_selection_of_nothing_fails(tmp_path, adapter):
    outcome = minirl_check(tmp_path, adapter(), "-k", "no_such_check")
    assert outcome.code != 0
    assert "select no cell" in outcome.output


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
        *["-k", "test_discount and values or own", "--evidence=probe"],
    )
    assert outcome.code == 0, outcome.output
    assert outcome.verdicts == {"discount[dqn]": "pass"}
    assert "2 passed" in outcome.output


@pytest.mark.parametrize("workers", ["0", "2"])
def test_one_line_gives_pytest_one_red_test_for_one_bug(tmp_path, adapter, workers):
    (tmp_path / "test_mine.py").write_text(f"""
from minirl.testing import check_tests
test_check = check_tests({adapter(MERGES_END_FLAGS)!r}, evidence="probe", json="r.json")
""")
    (tmp_path / "r.json").write_text('{"exit_code": 0}')
    cells = "[dqn] and (test_discount or test_time_limit or overwritten_endings)"
    outcome = python(tmp_path, "-m", "pytest", "-n", workers, "-k", cells, "-rf")
    assert re.search(r"1 failed, 1 passed, (\d+ deselected, )?1 xfailed", outcome.output)
    assert "FAILED test_mine.py::test_check::test_time_limit[dqn]" in outcome.output
    assert "also in: overwritten_endings[dqn]" in outcome.output
    assert '"exit_code": 1' in (tmp_path / "r.json").read_text()


def test_a_pytest_run_in_which_nothing_passes_fails(tmp_path, adapter):
    source = f"import minirl.testing\ntest_check = minirl.testing.check_tests({adapter()!r})"
    (tmp_path / "test_mine.py").write_text(source)
    outcome = python(tmp_path, "-m", "pytest", "-k", "test_recall")
    assert outcome.code == 1
    assert "Nothing passed" in outcome.output


def test_the_kit_and_the_checks_import_no_torch(tmp_path):
    code = "from minirl.testing import command, plugin; plugin.check_tests()"
    outcome = python(tmp_path, "-c", f"{code}; import sys; sys.exit('torch' in sys.modules)")
    assert outcome.code == 0, outcome.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sb4", "no adapter called 'sb4'"),
        ("missing.py", "does not exist"),
        ("--seed -1", "--seed must be from 0"),
        ("--workers 0", "--workers must be 1 or more"),
        ("--algorithm a2c", "run `minirl audit`"),
        ("-k nothing_at_all", "select no cell"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, arguments, words):
    outcome = minirl_check(tmp_path, *arguments.split())
    assert (outcome.code, words in outcome.output) == (2, True)


def test_a_new_adapter_loads_and_says_what_to_fill_in(tmp_path):
    path = tmp_path / "fresh.py"
    assert command.new_adapter([str(path)]) == 0
    outcome = minirl_check(tmp_path, path, "-k", "test_reward[ppo]")
    assert "call your trainer here" in outcome.cells["reward[ppo]"]["diagnosis"]
    path.write_text("my own work")
    with pytest.raises(SystemExit, match="2"):
        command.new_adapter([str(path)])
    assert path.read_text() == "my own work"
