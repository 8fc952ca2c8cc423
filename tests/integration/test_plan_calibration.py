"""`afmesh plan --calibrate`, and the mesh that its commands start."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from afmesh.cli.main import app
from afmesh.planner.hardware.calibration import Calibration
from support.mesh import AFMESH, Client, Process

VERSION_1 = Path(__file__).parents[1] / "support/calibration_v1.json"  # as afmesh 0.1.0 wrote it, for this model:
ITS_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


def plan(model, *flags):
    return CliRunner().invoke(app, ["plan", model, "--json", *map(str, flags)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_calibration_is_kept_and_its_winner_serves(model, tmp_path, device):
    saved = tmp_path / "timings.json"
    flags = ("--calibration", saved, "--context", 48, "--tpot-ms", 60_000)
    asked = map(str, (*flags, "--calibrate", "--device", device, "--gpus", 1))
    measured = subprocess.run([*AFMESH, "plan", model, "--json", *asked], capture_output=True, text=True)
    assert measured.returncode == 0, measured.stderr
    found, timings = json.loads(measured.stdout), json.loads(saved.read_text())
    assert (found["software"], timings["version"]) == ("calibrated", 2)
    assert found["split"][0]["layout"] == "1 attention + 1 FFN"
    assert timings["transport"].startswith("UCX")
    assert (timings["host"]["shortcut"] is not None) == (device == "cuda")
    assert timings["host"]["ucx"]["round_trip"] + timings["host"]["ucx"]["launch"] > 0
    assert not any("calibration" in note for note in found["notes"])
    assert max(timings["kernels"]["prefill"]["seconds"] + timings["kernels"]["chunk"]["seconds"]) > 0

    # The predictions are the file's: with a head that takes a second longer, so does a step.
    def step():
        found = json.loads(
            plan(model, *flags, "--colocated", "--gpus", 1, "--max-num-seqs", 4, "--input-len", 0).stdout
        )
        return found["colocated"][0]["step_ms"], found["commands"]

    before, commands = step()
    timings["kernels"]["head"]["seconds"] = [seconds + 1 for seconds in timings["kernels"]["head"]["seconds"]]
    saved.write_text(json.dumps(timings))
    assert step()[0] == pytest.approx(before + 1000)
    assert "the calibration is of" in plan(model, *flags, "--quantization", "fp8").stderr

    script = "\n".join([f'afmesh() {{ exec {sys.executable} -m afmesh.cli.main "$@"; }}', *commands])
    with Process("-c", script, command=["bash"], env={"AFMESH_PORT": "0"}) as process:
        client = Client(process.wait_for_log(r"is serving .* at (\S+)/v1")[1])
        with client.http:
            assert [len(tokens) for tokens in client.tokens_at_once([[5] * 40] * 4, 8)] == [8] * 4
            assert client.metrics()["attention_preemptions_total"] == 0


def test_a_calibration_of_version_1_opens_whole_and_gives_a_plan(tmp_path):
    stored = json.loads(VERSION_1.read_text())
    stored["host"]["policy"] += stored["host"].pop("poll")
    assert Calibration.load(VERSION_1).model_dump(mode="json") == stored | {
        "kernels": stored["kernels"] | {"prefill": None, "chunk": None}
    }

    (tmp_path / "config.json").write_text(json.dumps(ITS_MODEL))
    found = json.loads(plan(str(tmp_path), "--calibration", VERSION_1, "--gpus", 1, "--context", 48).stdout)
    assert (found["software"], found["split"][0]["layout"]) == ("calibrated", "1 attention + 1 FFN")
    assert "an earlier afmesh" in found["notes"][0]


@pytest.mark.parametrize(("version", "poll"), [(1, -1e-9), (1, "soon"), (1, None), (2, 1e-7), (3, 1e-7)])
def test_a_calibration_that_fits_no_version_is_refused(tmp_path, version, poll):
    stored = json.loads(VERSION_1.read_text()) | {"version": version}
    stored["host"]["poll"] = poll
    (tmp_path / "timings.json").write_text(json.dumps(stored))
    (tmp_path / "config.json").write_text(json.dumps(ITS_MODEL))
    result = plan(str(tmp_path), "--calibration", tmp_path / "timings.json")
    assert (result.exit_code, "pass --calibrate" in result.stderr) == (2, True)
