"""Temporary folders that go away however their process ends."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Services leave by `os._exit` or are killed, so only another process can clean up. It also makes the folder, which
# therefore never exists unwatched. A child of the owner's may still be writing there at the first attempt.
JANITOR = """
trap '' HUP INT PIPE QUIT TERM
folder=$(mktemp -d "$1XXXXXXXX") || exit
echo "$folder"
read -r _
rm -rf "$folder" || { sleep 1; rm -rf "$folder"; }
"""


@contextlib.contextmanager
def scratch_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """A private folder, which is removed when the block or the process ends. Raises OSError if none can be made."""
    stem = Path(parent or tempfile.gettempdir(), prefix).absolute()
    with subprocess.Popen(
        ["/bin/sh", "-c", JANITOR, "afmesh-janitor", stem], start_new_session=True,
        env=os.environ | {"PATH": os.pathsep.join([*os.get_exec_path(), os.defpath])},
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ) as janitor:  # fmt: skip
        try:
            assert janitor.stdout is not None
            said = os.fsdecode(janitor.stdout.readline()).removesuffix("\n")
            if not said.startswith(str(stem)):
                raise OSError(f"cannot make a folder in {stem.parent}: {said}")
            yield Path(said)
        finally:
            janitor.communicate(b"\n")  # closing its input would not do if a fork of this process holds that too
