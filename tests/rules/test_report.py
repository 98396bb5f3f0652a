"""The report that both commands give: its exit code, its tests, its files and its options."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from minirl.cli import main
from minirl.rules import Result, files
from minirl.rules.causes import trace
from minirl.rules.known import accepted, read_known
from minirl.rules.options import Options
from minirl.rules.report import Report

PASS = Result("gae", "pass")
FAILURE = Result("row_use", "fail", "1", "2", "uneven", faults=["uneven"])
COMMANDS = {"audit": ["--", "python", "train.py"], "check": []}


@pytest.mark.parametrize(
    ("results", "others", "code"),
    [
        ([PASS], {}, 0),
        ([PASS, *(Result("a", word) for word in ("known", "unsupported", "unread"))], {}, 0),
        ([], {}, 3),
        ([Result("a", "known"), Result("b", "unsupported")], {}, 3),
        ([PASS, Result("a", "unread", core=True)], {}, 3),
        ([PASS, Result("a", "crash")], {}, 3),
        ([PASS, Result("a", "timeout")], {}, 3),
        ([PASS], dict(trouble="It ended early."), 3),
        ([PASS], dict(require=2), 3),
        ([PASS, FAILURE, Result("a", "crash")], dict(trouble="It ended early."), 1),
    ],
)
def test_the_exit_code_and_junit_agree_on_success(results, others, code):
    report = Report("", results, **others)
    assert report.exit_code == report.as_json()["exit_code"] == code
    suite = ElementTree.fromstring(files.as_junit(report)).find("testsuite")
    assert bool(suite.findall("*/failure")) == bool(int(suite.get("failures"))) == bool(code)


def test_each_cause_is_one_red_test():
    def failed(rule, case, name, **others):
        return Result(rule, "fail", "1", "2", name, faults=[name], case=case, **others)

    results = [
        failed("time_limit", "ppo", "cut"),
        failed("time_limit", "dqn", "cut"),
        Result("gae", "unread", case="ppo", core=True, follows_from="time_limit[ppo]"),
        failed("dict_endings", "ppo", "dicts", evidence="probe"),
        failed("save_and_load", "ppo", "weights", evidence="probe"),
        Result("ratio", "pass", case="ppo"),
        Result("softmax", "unread", case="ppo"),
    ]
    report = Report("", trace(results))
    outcomes = [report.outcome(result)[0] for result in report.results]
    assert outcomes == ["fail", "xfail", "xfail", "xfail", "fail", "pass", "skip"]
    assert "explains: gae[ppo] dict_endings[ppo]" in report.outcome(results[0])[1]
    assert files.as_junit(report).count("<failure") == 2


def test_text_stays_text_in_every_file():
    text = "<script>\x1b[31m&"
    report = Report(text, [replace(FAILURE, diagnosis=text)], heading=[text], trouble=text)
    assert "<script>" not in files.as_page(report)
    assert "<script>[31m&" in ElementTree.fromstring(files.as_junit(report)).findtext("*/*/failure")


def test_the_page_links_only_to_what_it_shows():
    page = files.as_page(Report("", [FAILURE, Result("gae", "unread"), Result("ratio", "known")]))
    assert re.findall('href="#(.*?)"', page) == re.findall('id="(.*?)"', page) == ["row_use"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_known_file_in_another_encoding_is_told_the_right_one(encoding, tmp_path):
    (path := tmp_path / "known.txt").write_text("gae ppo  # café", encoding)
    with pytest.raises(ValueError, match="Save it again as UTF-8"):
        read_known(path)


def test_one_file_of_known_failures_serves_both_commands(tmp_path):
    lines = "# ours\r\n\r\nrow_* ppo  # why\r\nrecall dqn-recurrent\r\nexpect_gamma a2c\r\n"
    (path := tmp_path / "known.txt").write_bytes(lines.encode("utf-8-sig"))
    known = read_known(path)
    assert accepted(FAILURE, known, "ppo") == replace(FAILURE, verdict="known", known="why")
    assert accepted(FAILURE, known, "a2c") == FAILURE


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("ppo", "ac"),
        ("APPO", "b"),
        ("time_limit and not (appo or masked)", "a"),
        ("test_time_limit[ppo]", "a"),
        ("clipping", "c"),  # its topic
        ("__import__('os')", None),
        ("ppo dqn", None),
        ("ppo and", None),
    ],
)
def test_selection(expression, selected):
    cells = dict(a=("time_limit", "ppo"), b=("time_limit", "appo"), c=("ratio", "ppo-masked"))
    if selected is None:
        with pytest.raises(ValueError, match="-k takes words"):
            Options(select=expression)
    else:
        options = Options(select=expression)
        assert "".join(key for key in cells if options.selects(*cells[key])) == selected


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "known", "words"),
    [
        ("--require -1", "", "--require must be 0 or more"),
        ("--max-seconds 0", "", "--max-seconds must be more than 0"),
        ("--guard none", "", "--guard must be one of overlay"),
        ("--json .", "", "is a folder, and a file is needed"),
        ("--junitxml known.txt/r.xml", "", "Choose another path"),
        ("--known known.txt --html known.txt", "", "is an input"),
        ("--json r --html r", "", "another report"),
        ("--list --json r.json", "", "`json` would do nothing"),
        ("--list -k no_such_rule", "", "no rule matches"),
        ("-k no_such_rule", "", " no "),
        ("--known missing.txt", "", "cannot read the known failures"),
        ("--known known.txt", "time_limit", "known.txt:1: write `RULE CASE"),
        ("--known known.txt", "\ntruncation ppo", "known.txt:2: `truncation ppo` matches nothing"),
        ("--known known.txt", "bootstrap ppo", "matches nothing"),
    ],
)
def test_bad_options_are_explained(command, arguments, known, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("known.txt").write_text(known)
    assert main([command, *arguments.split(), *COMMANDS[command]]) == 2
    assert words in capsys.readouterr().err
    assert Path("known.txt").read_text() == known


def test_both_commands_list_a_rule_in_the_same_words(capsys):
    listed = []
    for command in COMMANDS:
        assert main([command, "--list", "-k", "test_time_limit"]) == 0
        listed.append(re.split(r"\n\n", capsys.readouterr().out)[0].strip())
    assert listed[0] == listed[1]
    assert "A time limit cuts the episode" in listed[0]
