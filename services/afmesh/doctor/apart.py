"""Runs calls in processes of their own, because a broken driver can hang or crash whoever touches it."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from afmesh.runtime.scratch import scratch_folder

T = TypeVar("T")


class Failed(Exception):
    """A call raised, crashed or ran out of time."""


def run_apart(
    calls: Sequence[Callable[[], T]], seconds: float, variables: Mapping[str, str] = {}, fds: Sequence[int] = ()
) -> list[T]:
    """The results of calls that run at the same time. When one fails, all end."""
    with scratch_folder("afmesh-doctor-") as folder, contextlib.ExitStack() as cleanup:
        children = {}
        for index, call in enumerate(calls):
            path = folder / str(index)
            path.write_bytes(pickle.dumps(call))
            with path.with_suffix(".log").open("wb") as log:
                children[path] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, path, str(seconds)],
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**os.environ, **variables}, pass_fds=fds,
                )  # fmt: skip
            cleanup.callback(_end, children[path])
        deadline = time.monotonic() + seconds
        while any(child.poll() != 0 for child in children.values()):
            for path, child in children.items():
                if child.poll():
                    raise Failed(_cause(child.returncode, path.with_suffix(".log")))
            if time.monotonic() > deadline:
                raise Failed(f"no answer within {seconds:g} s")
            time.sleep(0.02)
        return [pickle.loads(path.read_bytes()) for path in children]


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver outlives even this
        child.wait(2)


def _cause(code: int, log: Path) -> str:
    last_words = " ".join(log.read_text(errors="replace").split())[-600:]
    return f"its process ended with {signal.strsignal(-code)}. {last_words}".strip() if code < 0 else last_words


def _main(path: Path, seconds: float) -> NoReturn:
    signal.setitimer(signal.ITIMER_REAL, seconds + 5)  # ends this process if its parent is gone
    try:
        path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes())()))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        os._exit(1)
    os._exit(0)  # UCX's destructors can wait for a peer that is gone


if __name__ == "__main__":
    _main(Path(sys.argv[1]), float(sys.argv[2]))
