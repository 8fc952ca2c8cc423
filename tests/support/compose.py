"""deploy/compose under a real Docker engine."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from support.mesh import Client

FOLDER = Path(__file__).parents[2] / "deploy/compose"
_SETTINGS = ("AFMESH_", "HF_", "OTEL_", "COMPOSE_", "MODEL", "RUN_AS")


def docker(*arguments, env=None):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, env=env, timeout=1500)
    assert done.returncode == 0, f"docker {arguments} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout.strip()


class Compose:
    """A project of its own, so that a developer's volumes stay as they are."""

    def __init__(self, *overrides, **variables):
        self._files = [word for file in (FOLDER / "compose.yaml", *overrides) for word in ("-f", file)]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)} | variables
        self.client = Client("http://127.0.0.1:8000", variables.get("AFMESH_API_KEY"))

    def __call__(self, *arguments):
        return docker("compose", "-p", "afmesh-check", *self._files, *arguments, env=self._env)

    @contextlib.contextmanager
    def up(self, *flags):
        try:
            self("up", "--wait", "--wait-timeout", 240, *flags)
            yield self
        finally:
            print(self("--profile", "*", "logs", "--tail", 40))
            self("--profile", "*", "down", "--volumes", "--timeout", 1)

    def containers(self, *services):
        """What `docker inspect` says of those that run."""
        return json.loads(docker("inspect", *self("ps", "--quiet", *services).split()))
