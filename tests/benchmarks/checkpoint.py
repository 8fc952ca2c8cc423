"""Writes a full-size random checkpoint, for comparing servers. Each one's own dummy weights would route differently."""

import json
import re
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from afmesh.models.weights import DummyWeights
from afmesh.spec.families import read_spec
from afmesh.spec.tensors import expected_tensors


def _write_file(path, shapes):
    torch.set_num_threads(1)
    weights = DummyWeights(torch.bfloat16, torch.device("cpu"))
    save_file({name: weights.read(name, shape) for name, shape in shapes.items()}, path, {"format": "pt"})


def write_checkpoint(folder, config):
    """A file for each layer, and one for the rest."""
    files = defaultdict(dict)
    for name, shape in expected_tensors(read_spec(config), ()).items():
        files[f"model-{''.join(re.findall(r'layers.([0-9]+)', name)) or 'ends'}.safetensors"][name] = shape
    with ProcessPoolExecutor(12) as pool:
        list(pool.map(_write_file, [Path(folder, name) for name in files], files.values()))
    weight_map = {name: file for file, shapes in files.items() for name in shapes}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    Path(folder, "config.json").write_text(json.dumps(config))
