"""Starts and ends a service process: signals, exit codes, and waits that explain themselves."""

import asyncio
import contextlib
import ctypes
import errno
import faulthandler
import gc
import logging
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

import uvloop

from afmesh.runtime import health, network, notices, telemetry
from afmesh.runtime.config import LogConfig
from afmesh.runtime.errors import StartupError
from afmesh.runtime.logs import configure_logging

log = logging.getLogger(__name__)
T = TypeVar("T")

CANNOT_START = 78  # EX_CONFIG: tells a supervisor that a restart would fail the same way
DRAIN_SECONDS = 30.0
HANDOVER_SECONDS = 600.0  # the longest that an FFN worker drains, while its successor loads
PARENT_VARIABLE = "_AFMESH_PARENT"
_SPAWNER_VARIABLE = "_AFMESH_SPAWNER"
_REMIND_SECONDS = 10.0
_PR_SET_PDEATHSIG = 1
_SYS_PIDFD_OPEN = 434  # on x86-64 and Arm alike. conda-forge's Python has no os.pidfd_open


def run_service(
    role: str, main: Callable[[asyncio.Event], Coroutine[Any, Any, None]], logs: LogConfig,
    health_address: str | None = None,
) -> NoReturn:  # fmt: skip
    """Runs `main(stop)` on uvloop and exits. SIGTERM or SIGINT sets `stop`; a second one ends the process."""
    configure_logging(role, logs)
    _follow_parent()
    network.raise_open_files()
    os.environ[_SPAWNER_VARIABLE] = str(os.getpid())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # prints where every thread is

    async def run() -> NoReturn:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lambda: _exit(1) if stop.is_set() else stop.set())
        try:
            if health_address:
                await health.listen(health_address)
            await main(stop)
        except StartupError as error:
            log.critical("cannot start: %s", error)
            notices.send(error=str(error))
            _exit(CANNOT_START)
        except Exception as error:
            log.critical("failed", exc_info=True)
            log.critical("where each thread was:\n%s", _stacks())
            notices.send(error=f"{type(error).__name__}: {error}")
            _exit(1)
        _exit(0)

    uvloop.run(run())


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    ).rstrip()


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """For imports and the like, whose objects last as long as the process. The garbage collector never looks at them.

    Collecting would take a fifth of an import's time, and each later pass over them would pause all streams.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _exit(code: int) -> NoReturn:
    # Destructors of CUDA graphs, UCX endpoints and gRPC channels can wait on peers that are gone.
    # The kernel releases everything that these processes hold, so none of them needs to run.
    telemetry.stop()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


def _follow_parent() -> None:
    """Has the kernel kill a supervised process when its launcher dies, even while it is stopped or stuck."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent is not None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(parent):
            _exit(1)


def follow_spawner() -> None:
    """Ends a process that a library has spawned, once its service has gone.

    PR_SET_PDEATHSIG will not do, as it fires when the spawning thread ends. Nor will getppid, which names another
    process if the service has died already.
    """

    def watch(service: int) -> None:
        descriptor = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, service, 0)
        if descriptor >= 0:
            select.select([descriptor], [], [])
        if descriptor >= 0 or ctypes.get_errno() == errno.ESRCH:  # kernels before 5.3 have no such descriptors
            os._exit(1)

    threading.Thread(target=watch, args=(int(os.environ[_SPAWNER_VARIABLE]),), name="parent", daemon=True).start()


def hide_torch() -> None:
    """Keeps transformers from loading torch, which triples the memory of a process that only needs text."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


async def first_of(*work: Awaitable[Any]) -> Any:
    """The result of whichever finishes first. The others are cancelled."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


async def unless_stopped(stop: asyncio.Event, step: Coroutine[Any, Any, T]) -> T:
    """Runs a step of start-up. There is nothing to drain yet, so a signal ends the process at once."""

    async def leave() -> T:
        await stop.wait()
        _exit(0)

    result: T = await first_of(step, leave())
    return result


class Changes:
    """Wakes every task that waits for some shared state to change."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._next.wait()

    async def until(self, missing: Callable[[], str], timeout: float) -> None:
        """Waits until `missing()` is empty, logging what it says. Raises TimeoutError with the same words."""
        deadline = time.monotonic() + timeout
        remind = time.monotonic() + 1.0
        while what := missing():
            now = time.monotonic()
            if now >= deadline:
                raise TimeoutError(f"waited {timeout:.0f} s for {what}")
            if now >= remind:
                log.info("waiting for %s", what)
                remind = now + _REMIND_SECONDS
            await self.wait(min(deadline, remind) - now)
