"""The script changes none of the user's files, runs as it does alone, and leaves nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from minirl.audit import guards
from minirl.audit.script import Request, tail
from minirl.audit.session import listen
from nightly.audit.planted import assert_clean, audit, write_trainer
from tests.audit import file_operations

posix = pytest.mark.skipif(os.name != "posix", reason="needs a shell, links or signals")
# The audit, as a user who is not root starts it.
AS_A_USER = ("unshare", "--map-user=1000", "--map-group=1000")


@pytest.fixture(params=guards.GUARDS)
def guard(request, tmp_path_factory):
    """Skipped only where the system itself lacks what the guard needs."""
    needs = {
        "overlay": ["unshare", "--map-root-user", "--mount", "true"],
        "landlock": [
            sys.executable,
            "-c",
            "import landlock as l; 1 / (l.landlock_abi_version() > 2)",
        ],
        "sandbox-exec": ["sandbox-exec", "-p", "(version 1) (allow default)", "true"],
        "copy": [sys.executable, "-c", ""],
    }[request.param]
    if not shutil.which(needs[0]) or subprocess.run(needs, capture_output=True).returncode:
        pytest.skip(f"this system has no {request.param}")
    return request.param


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.name != "report.json")
    return {
        path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        if path.is_file()
        else None
        for path in paths
    }


def run(folder, source, guard=None, **keywords):
    """In `folder`/work, with everything in `folder` watched."""
    (work := folder / "work").mkdir(exist_ok=True)
    (work / "train.py").write_text(textwrap.dedent(source))
    before = contents(folder)
    report = audit(work, options=[f"--guard={guard}"] if guard else [], **keywords)
    assert contents(folder) == before
    assert guard in (None, report["guard"])
    assert guards.GUARDS[report["guard"]] in report["text"]
    return report


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    file_operations.prepare(folder)
    subprocess.run([sys.executable, file_operations.__file__, "."], cwd=folder, check=True)
    return folder / "alone.json"


@posix
@pytest.mark.xdist_group("file-operations")
def test_files_change_for_the_script_and_for_nobody_else(guard, alone, tmp_path):
    assert sum(map(len, file_operations.OPERATIONS.values())) >= 50
    work = tmp_path / "work"
    for place in work / "near", tmp_path / "linked", work / "absolute", tmp_path / "elsewhere":
        file_operations.prepare(place)
    (work / "link").symlink_to(tmp_path / "linked")
    shutil.copy(alone, work)
    places = ["near", "link", work / "absolute", tmp_path / "elsewhere"]
    source = Path(file_operations.__file__).read_text()
    report = run(tmp_path, source, guard, command=[sys.executable, "train.py", *places])
    # A shell works in the copy, and cannot be redirected from an absolute path.
    shell_runs_in = {"overlay": 4, "copy": 0}.get(guard, 2)
    for index in range(4):
        refused = [] if index < shell_runs_in else ["shell"]
        assert f"place {index}: refused {refused}, differing []" in report["text"], report["text"]


@posix
def test_a_launcher_runs_where_the_system_guards_it(guard, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "train.log").write_text("mine")
    (work / "venv" / "bin").mkdir(parents=True)
    (work / "venv" / "pyvenv.cfg").touch()
    (work / "venv" / "bin" / "activate").write_text(f"PYTHON={sys.executable}")
    (work / "train.sh").write_text(". venv/bin/activate; $PYTHON train.py | tee train.log")
    launched = partial(run, tmp_path, "print('it trains')", guard, command=["sh", "train.sh"])
    if guard == "copy":
        with pytest.raises(AssertionError, match="sh is not run, since it is no Python"):
            launched()
    else:
        assert "it trains" in launched()["text"]
    assert (work / "train.log").read_text() == "mine"


@posix
@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(['rm', f])",
        "subprocess.run('rm ' + f, shell=True)",
        "subprocess.run([sys.executable, '-X', 'utf8', '-E', '-c', f'open({f!r}, \"w\")'])",
        "subprocess.run([sys.executable, '-c', f'open({f!r}, \"w\")'], env={})",
        "os.execvp('rm', ['rm', f])",
        "os.posix_spawnp('rm', ['rm', f], os.environ)",
    ],
)
def test_with_no_guard_from_the_system_no_other_program_starts(start, tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    source = f"import os, subprocess, sys; f = {str(tmp_path / 'best.pt')!r}; {start}"
    assert "from your files on this system" in run(tmp_path, source, "copy")["text"]


def test_a_child_that_is_started_in_a_real_folder_works_in_a_copy(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    child = [
        sys.executable,
        "-c",
        "import io; print('wrote', io.FileIO('best.pt', 'w').write(b'a'))",
    ]
    source = f"import subprocess; subprocess.run({child!r}, cwd={str(tmp_path)!r})"
    assert "wrote 1" in run(tmp_path, source, "copy")["text"]


def test_a_route_that_is_not_redirected_is_refused(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    report = run(tmp_path, f"import io; io.FileIO({str(tmp_path / 'best.pt')!r}, 'w')", "copy")
    assert "cannot redirect" in report["text"]


@posix
def test_a_guard_that_does_not_hold_is_passed_over(tmp_path, monkeypatch):
    broken = [("overlay", ["env"]), ("landlock", ["no-such-program"]), ("copy", [])]
    monkeypatch.setattr(guards, "_prefixes", lambda scratch: broken)
    monkeypatch.chdir(tmp_path)
    assert listen(Request([sys.executable, "-c", "open('new', 'w')"]), None, 60).guard == "copy"
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("guard", ["overlay"], indirect=True)
def test_the_overlay_needs_no_root(guard, tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    source = "import os; os.system('echo new > best.pt'); print(os.getuid(), *open('best.pt'))"
    command = [*AS_A_USER, sys.executable, "-m", "minirl", "audit", "--", sys.executable, "-c"]
    said = subprocess.run([*command, source], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "overlay" in said
    assert "1000 new" in said
    assert (tmp_path / "best.pt").read_text() == "mine"


def test_a_script_finds_what_it_finds_alone(guard, tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("")
    (work := tmp_path / "work").mkdir()
    with (work / "large.bin").open("wb") as file:  # more than a copy takes
        file.truncate(2**28 + 1)
    if os.name == "posix":  # where a socket's path is limited
        (long := tmp_path / ("long" * 20)).mkdir()
        monkeypatch.setenv("TMPDIR", str(long))
    (work / "train.py").write_text("""
import ctypes, multiprocessing, os, shutil, sys
from markupsafe import _speedups
if __name__ == "__main__":
    sys.path.append("..")
    import beside
    assert os.path.getsize("large.bin") == 2**28 + 1
    multiprocessing.Manager().dict()
    for name in "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR":  # a library that was just written
        ctypes.CDLL(shutil.copy(_speedups.__file__, f"{os.environ[name]}/{name}.so"))
    print("all found")
""")
    report = audit(work, options=[f"--guard={guard}"])
    assert "all found" in report["text"], report["text"]


def test_in_a_copy_the_report_is_the_same_and_no_puppet_replaces_a_checkpoint(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    save = f"torch.save(agent.state_dict(), {str(tmp_path / 'best.pt')!r})"
    loop = "    for _ in range(500):\n"
    edits = [(loop, f"{loop}        {save}\n"), ("(1 - terminated)", "(1 - ended)")]
    write_trainer(tmp_path, "vector_ppo", edits)
    report = run(tmp_path, (tmp_path / "train.py").read_text(), "copy")
    assert [(c["rule"], c["where"][:9]) for c in report["causes"]] == [("time_limit", "train.py:")]


def test_torchscript_is_read_and_saved(tmp_path):
    """With Gaussian actions, which no other test records live."""
    edits = [("mlp(env.observation_space.shape[0], outputs)", "torch.jit.script(mlp(3, 1))")]
    edits += [("    obs = tensor([env", "    agent.actor.save('actor.pt')\n    obs = tensor([env")]
    write_trainer(tmp_path, "vector_ppo", edits)
    assert_clean(audit(tmp_path, "--env", "Pendulum-v1"), "ppo", gamma=0.97, entropy_coef=0.02)


def test_trackers_are_switched_off_whatever_the_script_asks_for(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "wandb.py").write_text("def init(mode): print('wandb is', mode)")
    report = run(tmp_path, "import wandb; wandb.init(mode='online')")
    assert "wandb is disabled" in report["text"]


@pytest.mark.parametrize("flag", ["-I", "-E", "-S", "-uI"])
def test_a_python_that_would_skip_the_recorder_is_not_started(flag, tmp_path):
    with pytest.raises(AssertionError, match="does not load the audit's recorder"):
        audit(tmp_path, command=[sys.executable, flag, "-c", "open('ran', 'w')"])
    assert not (tmp_path / "ran").exists()


SLEEP = "import os, time; os.chdir(os.environ['TMPDIR']); time.sleep(99)"


def named(word):
    """Those that are asleep. One that is still starting would notice the audit's end by itself."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[1:] == ["-c", SLEEP, word] and process.cwd().endswith("/s/tmp"):
                found.append(process)
    return found


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@posix
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "its own"])
def test_however_the_audit_ends_nothing_is_left(ending, tmp_path):
    word = uuid.uuid4().hex
    (tmp_path / "train.py").write_text(f"""
import os, subprocess, sys, time
sleep = [sys.executable, "-c", {SLEEP!r}, "{word}"]
child = subprocess.Popen(sleep)
if not os.fork():  # an orphan, in a session of its own
    subprocess.Popen(sleep, start_new_session=True)
    os._exit(0)
child.wait()
""")
    (tmp_path / "a.json").write_text('{"exit_code": 0}')
    (tmp_path / "a.html").write_text("24 pass")
    command = [sys.executable, "-m", "minirl", "audit", "--json=a.json", "--html=a.html"]

    def obey_signals():  # which a job in the background, or under nohup, would ignore
        for number in signal.SIGINT, signal.SIGHUP:
            signal.signal(number, signal.SIG_DFL)

    command += ["--", sys.executable, "train.py"]
    with psutil.Popen(command, cwd=tmp_path, preexec_fn=obey_signals) as auditing:
        until(lambda: len(named(word)) == 2)
        processes = auditing.children(recursive=True)
        scratch = Path(named(word)[0].environ()["TMPDIR"]).parents[1]
        assert scratch.exists()
        if ending == "its own":
            next(p for p in named(word) if "train.py" in p.parent().cmdline()).kill()
        else:
            auditing.send_signal(getattr(signal, ending))
        assert auditing.wait() != 0

    def has_ended(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    until(lambda: all(map(has_ended, processes)) and not named(word) and not scratch.exists())
    assert json.loads((tmp_path / "a.json").read_text())["exit_code"] == 3
    assert "24 pass" not in (tmp_path / "a.html").read_text()


def test_the_output_that_is_shown_is_short_and_plain():
    printed = (
        "early\n" * 99 + "\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\x07\r\n1%\r2%\n" + "x" * 9999
    )
    *early, red, progress, long = tail(printed).splitlines()
    assert (len(early), progress, long) == (17, "2%", "x" * 200 + "...")
    assert red.endswith("red")
    assert red.isprintable()
