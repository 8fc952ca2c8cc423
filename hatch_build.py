"""Compiles the loop into the package. Zig is the compiler everywhere, so that installing needs none on the machine.

As a script, it rebuilds an editable install's. With `lint`, it checks the sources instead.
"""

import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = Path(__file__).parent / "common/afmesh/transport"
SOURCES = sorted(FOLDER.glob("csrc/*.c"))
UCX = Path(str(importlib.metadata.distribution("libucx-cu13").locate_file("libucx")))
# The loop names UCX's libraries and no path, and so gets the ones that ucxx has loaded. A simulation needs none.
LIBRARIES: dict[str, list[Any]] = {
    "libloop.so": [*SOURCES, f"-L{UCX}/lib", "-lucp", "-lucs"],
    "libmerging.so": [FOLDER / "csrc/merging.c"],
}
LANGUAGE = ["-std=gnu17", "-D_GNU_SOURCE", "-isystem", str(UCX / "include")]
WARNINGS = [
    "-Werror", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Wformat=2", "-Wundef", "-Wvla", "-Wcast-qual",
    "-Wmissing-prototypes", "-Wstrict-prototypes", "-Wimplicit-fallthrough",
]  # fmt: skip


def build(folder: Path, *flags: str, environment: dict[str, str] | None = None) -> None:
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{platform.machine()}-linux-gnu.2.28", *LANGUAGE]
    options = ["-O2", "-g0", "-shared", "-fPIC", "-fvisibility=hidden", *flags]
    for name, inputs in LIBRARIES.items():
        subprocess.run([*compiler, *options, *inputs, "-o", folder / name], env=environment, check=True)


def lint() -> None:
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder), *WARNINGS)
    subprocess.run([Path(sys.executable).with_name("clang-tidy"), "--quiet", *SOURCES, "--", *LANGUAGE], check=True)


class BuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as cache:  # or it stays in the user's home
            build(FOLDER, environment=os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache})
        # The libraries call no Python, so one wheel serves every version of it.
        build_data |= {"pure_python": False, "tag": f"py3-none-manylinux_2_28_{platform.machine()}"}
        build_data["artifacts"].extend(LIBRARIES)


if __name__ == "__main__":
    if sys.argv[1:] == ["lint"]:
        lint()
    else:
        build(FOLDER, *sys.argv[1:])
