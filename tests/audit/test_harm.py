"""The script changes none of the user's files, and leaves no process behind."""

import signal
import sys
import textwrap
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from nightly.audit.planted import audit, write_trainer


def contents(folder):
    files = (path for path in folder.rglob("*") if path.name != "report.json")
    return {path: path.read_bytes() if path.is_file() else None for path in files}


def run(folder, source, **keywords):
    (folder / "train.py").write_text(textwrap.dedent(source))
    before = contents(folder)
    report = audit(folder, **keywords)
    assert contents(folder) == before
    return report


def test_files_change_for_the_script_and_for_nobody_else(tmp_path):
    (tmp_path / "runs" / "old").mkdir(parents=True)
    for name in "runs/old/model.pt", "log.txt", "config.txt", "doomed.txt", "best.pt":
        (tmp_path / name).write_text("mine")
    report = run(
        tmp_path,
        """
        import os, shutil, sqlite3, subprocess, sys, tempfile, zipfile
        from pathlib import Path
        import filelock, numpy as np

        assert Path("config.txt").read_text() == "mine"
        with open(os.path.abspath("log.txt"), "a") as log:
            log.write(" and more")
        assert Path("log.txt").read_text() == "mine and more"
        shutil.copytree("runs", "backup")
        shutil.rmtree("runs")
        assert not os.path.exists("runs/old/model.pt")
        assert Path("backup/old/model.pt").read_text() == "mine"
        os.makedirs("runs/new")
        assert os.listdir("runs") == ["new"]
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write("newer")
        os.replace(file.name, "best.pt")
        Path("best.pt").rename("runs/new/best.pt")
        assert [path.read_text() for path in Path("runs").rglob("*.pt")] == ["newer"]
        os.remove("doomed.txt")
        with filelock.FileLock("runs/new/.lock"):
            pass
        np.save("array.npy", np.arange(3))
        assert np.load("array.npy").sum() == 3
        zipfile.ZipFile("model.zip", "w").close()
        sqlite3.connect("study.db").execute("create table trials (x)")
        subprocess.run([sys.executable, "-c", "open('config.txt', 'w').write('child')"], check=True)
        assert Path("config.txt").read_text() == "child"
        print("all seen")
        """,
    )
    assert "all seen" in report["text"], report["text"]


def test_a_write_through_a_link_is_seen_in_its_target(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    with suppress(OSError):
        (tmp_path / "link").symlink_to("best.pt")
    if not (tmp_path / "link").is_symlink():
        pytest.skip("Windows makes links only with a privilege, and Wine makes none")
    source = "open('link', 'w').write('newer'); print('it holds', open('best.pt').read())"
    assert "it holds newer" in run(tmp_path, source)["text"]


def test_a_route_that_is_not_redirected_is_refused(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    report = run(tmp_path, "import io; io.FileIO('best.pt', 'w')")
    assert "cannot redirect" in report["text"]


def test_a_puppet_never_replaces_a_checkpoint(tmp_path):
    """It is saved while training, from a `finally` and from an `atexit`, which a crash sets off."""
    (tmp_path / "best.pt").write_text("mine")
    save = f"torch.save(agent.state_dict(), {str(tmp_path / 'best.pt')!r})"
    loop = "    for _ in range(500):\n"
    saving = f"""\
    __import__("atexit").register(lambda: {save})
    try:
        {save}
        agent.load_state_dict(torch.load("best.pt"))
        raise KeyError("loaded what it saved")
    finally:
        {save}
"""
    write_trainer(tmp_path, "vector_ppo", [(loop, saving + loop)])
    report = run(tmp_path, (tmp_path / "train.py").read_text())
    assert "KeyError: 'loaded what it saved'" in report["text"]
    assert report["exit_code"] == 3


def test_no_process_is_left_behind(tmp_path):
    report = run(
        tmp_path,
        """
        import subprocess, sys, time
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        child, loner = subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)
        print("started", child.pid, loner.pid)
        """,
    )
    pids = list(map(int, report["text"].split("started ")[1].split()))
    assert len(pids) == 2
    for pid in filter(psutil.pid_exists, pids):
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_trackers_are_switched_off_whatever_the_script_asks_for(tmp_path):
    (tmp_path / "wandb.py").write_text("def init(mode): print('wandb is', mode)")
    report = run(tmp_path, "import wandb; wandb.init(mode='online')")
    assert "wandb is disabled" in report["text"]


@pytest.mark.parametrize("flag", ["-I", "-E", "-S", "-uI"])
def test_a_python_that_would_skip_the_recorder_is_not_started(flag, tmp_path):
    with pytest.raises(AssertionError, match="does not load the audit's recorder"):
        audit(tmp_path, command=[sys.executable, flag, "-c", "open('ran', 'w')"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_audit_ends_the_script(number):
    script = [sys.executable, "-c", "import time; time.sleep(600)"]
    # A job that a shell puts in the background ignores SIGINT, and so would its children.
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "-m", "minirl", "audit", "--", *script]
    with psutil.Popen(command, preexec_fn=listen) as auditing:
        while not auditing.children():
            time.sleep(0.05)
        (child,) = auditing.children()
        time.sleep(0.2)
        auditing.send_signal(number)
        assert auditing.wait() == 130
    assert not child.is_running()
