"""Runs `afmesh plan`, and reads the commands that it prints."""

import base64
import json
import shlex
import subprocess

import typer
from typer.testing import CliRunner

from afmesh.cli.main import app
from benchmarks.shapes import QWEN3_30B_A3B

SHORT = QWEN3_30B_A3B | {"num_hidden_layers": 8}  # quick to simulate


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def run(model, flags=""):
    return CliRunner().invoke(app, ["plan", model, *shlex.split(flags)], env={"TYPER_USE_RICH": "0"})


def plan(model, flags="", code=0):
    result = run(model, f"{flags} --json")
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def started(lines):
    """The commands that a shell would run for these lines, as the real command line reads them."""
    record = 'afmesh() { printf "%s\\0" "$@" "" | base64 -w0 | xargs echo; }'
    output = subprocess.check_output(["bash", "-c", "\n".join([record, *lines, "wait"])], env={"HEAD": "127.0.0.1"})
    for line in output.split():
        name, *arguments = base64.b64decode(line).decode().split("\0")[:-2]
        yield name, typer.main.get_command(app).commands[name].make_context(name, arguments).params
