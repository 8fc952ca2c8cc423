"""Compiles C for this very processor, and keeps the result in the user's cache."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

from afmesh.runtime.scratch import scratch_folder

_FLAGS = "-O3", "-march=native", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"
_SECONDS = 60


class CannotCompile(Exception):
    pass


def _name(folder: Path, compiler: list[str]) -> str:
    """It stands for all that the result depends on, so no other release or processor takes the file for its own."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    texts = [path.read_bytes() for path in sorted(folder.glob("*.[ch]"))]
    digest = hashlib.sha256(repr((texts, compiler, _FLAGS, features)).encode())
    return f"kernels-{digest.hexdigest()[:24]}.so"


def load(folder: Path) -> ctypes.CDLL:
    """One library of all the C in that folder."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    cached = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "afmesh", _name(folder, compiler))
    with contextlib.suppress(OSError):  # absent or damaged
        return ctypes.CDLL(str(cached))
    with contextlib.suppress(OSError):
        cached.parent.mkdir(parents=True, exist_ok=True)
    keep = os.access(cached.parent, os.W_OK)
    try:
        with scratch_folder("afmesh-kernels-", cached.parent if keep else None) as scratch:
            built = scratch / cached.name
            command = [*compiler, *_FLAGS, *map(str, folder.glob("*.c")), "-lm", "-o", str(built)]
            variables = os.environ | {"TMPDIR": str(scratch)}  # a compiler that is killed leaves its own files
            subprocess.run(command, env=variables, check=True, capture_output=True, timeout=_SECONDS)
            return ctypes.CDLL(str(built.replace(cached) if keep else built))
    except subprocess.CalledProcessError as error:
        raise CannotCompile(f"{compiler[0]} failed: {error.stderr.decode(errors='replace').strip()[-300:]!r}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotCompile(str(error)) from None
