"""`afmesh status`, run as a user runs it."""

import json
import subprocess

from support.mesh import AFMESH


def status(url, *flags):
    return subprocess.run([*AFMESH, "status", "--url", url, *flags], capture_output=True, text=True, timeout=60)


def status_json(url, *flags):
    return json.loads(status(url, "--json", *flags).stdout)
