"""A private MPS daemon, which lets processes that share a GPU run at the same time."""

import asyncio
import logging
import shutil
import subprocess
import tempfile

log = logging.getLogger(__name__)

_QUEUES = 96  # of the hardware's
LATE_QUEUES = 8  # for each worker that a resizing adds

_CONTROL = "nvidia-cuda-mps-control"
_WITHOUT_MPS = "the workers will take turns on the GPU, which adds about 0.3 ms to every layer"

# This script starts the daemon, and stops it when its own input closes. That happens however the launcher ends.
_WATCHDOG = f"""
trap '' INT TERM HUP
if {_CONTROL} -d </dev/null >/dev/null; then
    echo started
    cat >/dev/null
    echo quit -t 3 | timeout 8 {_CONTROL}
fi
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""


def mps_queues(workers: int) -> int:
    """For each of a GPU's first workers. Clients draw on one pool, and one that finds it empty fails as out of memory.

    Two later workers' are kept free, unless that would leave the first with fewer than those.
    """
    most = max((_QUEUES - 2 * LATE_QUEUES) // workers, min(_QUEUES // workers, LATE_QUEUES), 2)
    return min(1 << (most.bit_length() - 1), 32)


class Mps:
    def __init__(self) -> None:
        self._watchdog: asyncio.subprocess.Process | None = None

    async def start(self, environment: dict[str, str], wanted: bool) -> dict[str, str]:
        """Returns the variables that make a process its client; none, with the reason logged, if there is no daemon."""
        if not wanted:
            log.warning("--no-mps: %s", _WITHOUT_MPS)
            return {}
        if "CUDA_MPS_PIPE_DIRECTORY" in environment:
            log.info("using the MPS daemon that CUDA_MPS_PIPE_DIRECTORY names")
            return {}
        if shutil.which(_CONTROL) is None:
            log.warning("%s is not installed: %s", _CONTROL, _WITHOUT_MPS)
            return {}
        folder = tempfile.mkdtemp(prefix="afmesh-mps-")
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        self._watchdog = await asyncio.create_subprocess_exec(
            "sh", "-c", _WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env=environment | variables, start_new_session=True,
        )  # fmt: skip
        assert self._watchdog.stdout is not None
        if await asyncio.wait_for(self._watchdog.stdout.readline(), 30) != b"started\n":
            log.warning("the MPS daemon did not start: %s", _WITHOUT_MPS)
            return {}
        log.info("workers share a GPU, so they run under a private MPS daemon")
        return variables

    async def stop(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()
            await self._watchdog.wait()
