"""Runs a user's script, and sees what it leaves behind."""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from support.mesh import Process, wait_until

JUST_ENDS = """
from afmesh.local import LLM, SamplingParams

llm = LLM({model!r}, **{options!r})
output = llm.generate([[5, 6, 7]], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))[0]
print("tokens", output.outputs[0].token_ids, flush=True)
import os, sys, time
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_to_its_end(folder, model, options, kill=False):
    """Has no `close` and no `__main__` guard. Returns its log, once all its processes have ended within 5 s."""
    (folder / "script.py").write_text(JUST_ENDS.format(model=model, options=options))
    with (
        tempfile.TemporaryDirectory() as temporary,  # a short path, as MPS puts sockets there
        Process(folder / "script.py", folder / "go", command=[sys.executable], env={"TMPDIR": temporary}) as script,
    ):
        script.wait_for_log(r"tokens \[.*\]")
        family = psutil.Process(script.pid).children(recursive=True)
        assert len(family) >= 4
        start = time.monotonic()
        if kill:
            script.popen.kill()
        else:
            (folder / "go").touch()
        assert script.wait(5) == (-9 if kill else 0)
        wait_until(lambda: all(map(is_gone, family)), "the mesh to end", 5 - (time.monotonic() - start))
        assert not list(Path(temporary).glob("afmesh*"))
        assert "Traceback" not in script.log
        return script.log
