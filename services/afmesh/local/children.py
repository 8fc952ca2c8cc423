"""One supervised process of a mesh."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from afmesh.runtime import logs, notices
from afmesh.runtime.errors import StartupError
from afmesh.runtime.lifecycle import CANNOT_START, PARENT_VARIABLE

log = logging.getLogger(__name__)

_ERROR = re.compile(r"[\w.]*(?:Error|Exception)\b.*")  # a traceback's end, from before the service could send notices
_MAX_FAILED_STARTS = 3
_MAX_BACK_OFF_SECONDS = 10.0
_STEADY_SECONDS = 60.0  # after this long, earlier deaths no longer count toward the back-off


class Child:
    def __init__(self, arguments: Sequence[str], environment: dict[str, str], keep_fds: Sequence[int] = ()) -> None:
        self.role = arguments[0]
        self._arguments = arguments
        self._notices = notices.Listener()
        self.environment = environment | self._notices.environment | {PARENT_VARIABLE: str(os.getpid())}
        self._keep_fds = keep_fds
        self._process: asyncio.subprocess.Process | None = None
        self._last_error = ""
        self._ready = asyncio.Event()
        self.checked = asyncio.Event()  # once it has found nothing wrong that can be found without weights
        self.has_served = self.stopping = False

    @property
    def pid(self) -> int:
        """Of its latest process. Before the first it has a negative number, which is no other's."""
        return self._process.pid if self._process else -id(self)

    async def ready(self) -> None:
        await self._ready.wait()

    async def supervise(self) -> None:
        """Keeps it running. Raises, with the cause, if it cannot start."""
        failed_starts = deaths = 0
        while not self.stopping:
            started = time.monotonic()
            code = await self._run()
            if self.stopping:
                return
            # A process that was killed says nothing about whether it can start.
            crashed_early = not self._ready.is_set() and code not in (0, -signal.SIGKILL, -signal.SIGTERM)
            failed_starts = failed_starts + 1 if crashed_early else 0
            deaths = 1 if time.monotonic() - started > _STEADY_SECONDS else deaths + 1
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            if code == CANNOT_START or failed_starts >= _MAX_FAILED_STARTS:
                raise StartupError(f"the {self.role} process {how}: {self._last_error or 'see its log above'}")
            if not self._ready.is_set() and deaths > 2 * _MAX_FAILED_STARTS:
                raise StartupError(f"the {self.role} process {how} again before it was ready; is memory running out?")
            pause = min(0.25 * 2 ** (deaths - 1), _MAX_BACK_OFF_SECONDS)
            log.warning("the %s process %s; starting it again in %.2g s", self.role, how, pause)
            await asyncio.sleep(pause)

    async def _run(self) -> int:
        self._ready.clear()
        # A session of its own keeps Ctrl-C away from it, so that the launcher can stop things in order.
        self._process = process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", "afmesh.cli.main", *self._arguments,
            env=self.environment, pass_fds=self._keep_fds, start_new_session=True,
            stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, limit=1 << 24,
        )  # fmt: skip
        if self.stopping:
            process.kill()
        assert process.stderr is not None
        async for raw in process.stderr:
            line, notice = self._notices.split(raw.decode(errors="replace"))
            with contextlib.suppress(OSError):
                sys.stderr.write(logs.as_log_line(self.role, line))
            if error := _ERROR.match(line):
                self._last_error = error[0]
            self._last_error = notice.get("error", self._last_error)
            if notice.get("checked"):
                self.checked.set()
            if notice.get("ready"):
                self._ready.set()
                self.has_served = True
        return await process.wait()

    def stop(self, grace_seconds: float) -> Coroutine[Any, Any, None]:
        """Asks it to end. What this returns waits for that, and kills it after `grace_seconds` seconds."""
        asked_before, self.stopping = self.stopping, True
        if self._process is not None and not asked_before:  # a second signal would end it without its drain
            with contextlib.suppress(ProcessLookupError):
                self._process.terminate()
        return self._end(grace_seconds)

    async def _end(self, grace_seconds: float) -> None:
        if (process := self._process) is not None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), grace_seconds)
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
