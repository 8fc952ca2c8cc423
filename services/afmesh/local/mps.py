"""A private MPS daemon, which lets processes that share a GPU run at the same time."""

import asyncio
import logging
import shutil
import subprocess
import tempfile

log = logging.getLogger(__name__)

_CONTROL = "nvidia-cuda-mps-control"
_COST = "the workers will take turns on the GPU, which adds about 0.3 ms to every layer"

# The keeper starts the daemon and removes it once its input closes, as it does however the launcher ends.
_KEEPER = f"""
trap '' INT TERM HUP
if {_CONTROL} -d </dev/null >/dev/null; then
    echo started
    cat >/dev/null
    echo quit -t 3 | timeout 8 {_CONTROL}
fi
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""


class Mps:
    def __init__(self) -> None:
        self._keeper: asyncio.subprocess.Process | None = None

    async def start(self, environment: dict[str, str], wanted: bool) -> dict[str, str]:
        """Returns the variables that make a process its client; none, with the reason logged, if there is no daemon."""
        if not wanted:
            log.warning("--no-mps: %s", _COST)
            return {}
        if "CUDA_MPS_PIPE_DIRECTORY" in environment:
            log.info("using the MPS daemon that CUDA_MPS_PIPE_DIRECTORY names")
            return {}
        if shutil.which(_CONTROL) is None:
            log.warning("%s is not installed: %s", _CONTROL, _COST)
            return {}
        folder = tempfile.mkdtemp(prefix="afmesh-mps-")
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        self._keeper = await asyncio.create_subprocess_exec(
            "sh", "-c", _KEEPER, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            env=environment | variables, start_new_session=True,
        )  # fmt: skip
        assert self._keeper.stdout is not None
        if await asyncio.wait_for(self._keeper.stdout.readline(), 30) != b"started\n":
            log.warning("the MPS daemon did not start: %s", _COST)
            return {}
        log.info("workers share a GPU, so they run under a private MPS daemon")
        return variables

    async def stop(self) -> None:
        if self._keeper is not None and self._keeper.stdin is not None:
            self._keeper.stdin.close()
            await self._keeper.wait()
