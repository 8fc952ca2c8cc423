"""Kernels compile for other GPUs than the one that their tiles were timed on, and fit in their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from support.offline import GPUS

# With the least memory, and with kernels that the interpreter cannot run. The others take a minute each.
CASES = (
    [(name, "") for name in GPUS]
    if os.environ.get("ALL_GPUS")
    else [("L40S", ""), ("H100", "DeepSeek"), ("H100", "4 bits")]
)


@pytest.mark.parametrize(("name", "only"), CASES)
def test_they_fit(name, only, pytestconfig):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.offline", name, only]
    needs = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath / "tests", env=env))
    assert len(needs) >= 3
    assert {case: size for case, size in needs.items() if not 0 < size <= GPUS[name][1] << 10} == {}
