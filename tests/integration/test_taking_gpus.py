"""A worker that cannot open its GPU says why in one line."""

import pytest
import torch

from afmesh.runtime.errors import StartupError
from afmesh.transport import cuda
from afmesh.worker.base import take_gpu


@pytest.mark.parametrize("call", ["set_device", "synchronize"])
def test_one_without_memory_for_a_context(monkeypatch, call):
    def refuse(*_):
        raise torch.AcceleratorError("CUDA error: out of memory\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, call, refuse)
    monkeypatch.setattr(cuda, "gpu_index", lambda _: 0)
    with pytest.raises(StartupError, match=r"^cannot open GPU-a: CUDA error: out of memory$"):
        take_gpu("GPU-a")
