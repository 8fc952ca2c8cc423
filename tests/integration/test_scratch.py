"""A process leaves no temporary folder behind, whenever and however it ends."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from afmesh.runtime.scratch import scratch_folder
from support.mesh import wait_until

# Each stays in its folder until it is killed.
USERS = {
    "tokenizer": "import afmesh.spec.tokenizer_files as files; files._load = lambda *_: time.sleep(60)\n"
    "files.load_tokenizer(files.ModelSource('.'))",
    "compiler": "from afmesh.kernels.cpu.compiler import load; load(Path())",
    "doctor": "from afmesh.doctor.apart import run_apart; run_apart([partial(time.sleep, 60)], 60)",
}
PRELUDE = "import time; from functools import partial; from pathlib import Path\n"
HOLDER = "from afmesh.runtime.scratch import scratch_folder\nwith scratch_folder('afmesh-'): print(flush=True); input()"


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Where the test's processes keep their temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def start(script, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes, **options)


@pytest.mark.parametrize(("user", "file"), [("tokenizer", "*.json"), ("compiler", "tmp.*"), ("doctor", "0.log")])
def test_a_kill_in_the_middle_of_the_work_leaves_nothing(tmp_path, temporary, monkeypatch, user, file):
    (tmp_path / "tokenizer.json").write_text("{}")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setenv("CC", "sh -c 'mktemp; sleep 60'")
    with start(PRELUDE + USERS[user], cwd=tmp_path) as process:
        try:
            wait_until(lambda: list(temporary.rglob(file)), "its work to begin")
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not list(temporary.iterdir()), "the folder to go", 5)


def test_a_kill_before_the_folder_is_made_leaves_nothing(tmp_path, temporary, monkeypatch):
    os.mkfifo(gate := tmp_path / "gate")
    slow = tmp_path / "mktemp"
    slow.write_text(f'#!/bin/sh\ncat {gate}\n{shutil.which("mktemp")} "$@" | tee {tmp_path}/made')
    slow.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with start(HOLDER) as process, gate.open("w"):
        process.kill()
        process.wait()
    wait_until(lambda: "afmesh-" in "".join(path.read_text() for path in tmp_path.glob("made")), "the folder")
    wait_until(lambda: not list(temporary.iterdir()), "the folder to go", 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_to_every_process_leaves_nothing(temporary, number):
    with start(HOLDER, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        [janitor] = psutil.Process(process.pid).children()
        assert list(temporary.iterdir())
        janitor.send_signal(number)
        process.send_signal(number)
    wait_until(lambda: not list(temporary.iterdir()), "the folder to go", 5)


def test_a_folder_is_private_and_has_gone_when_its_block_ends(tmp_path):
    (parent := tmp_path / "a $b 'c'").mkdir()
    with scratch_folder("afmesh-", parent) as folder:
        (folder / "link").symlink_to(tmp_path)
        assert (folder.parent, folder.stat().st_mode & 0o777) == (parent, 0o700)
    assert not list(parent.iterdir())
    with pytest.raises(OSError, match="No such file"), scratch_folder("afmesh-", tmp_path / "absent"):
        pass
