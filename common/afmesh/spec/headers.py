"""What a checkpoint holds, from its files' headers alone."""

import json
import logging
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from afmesh.runtime.errors import StartupError
from afmesh.spec.mixers import Shape
from afmesh.spec.source import ModelSource

log = logging.getLogger(__name__)

READERS = 16  # a hub or a network file system answers many small reads at once
_MAX_HEADER_BYTES = 100_000_000  # the format's limit


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Each tensor's entry. Leaves the file at the start of the values."""
    tensors: dict[str, Any] = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
    tensors.pop("__metadata__", None)
    return tensors


def tensor_names(source: ModelSource) -> Collection[str]:
    """Downloads a checkpoint that is a single file."""
    if listed := source.weight_map():
        return listed
    with open(path := source.weight_file({}, ""), "rb") as file:
        try:
            return read_header(file)
        except (ValueError, TypeError, AttributeError):
            raise StartupError(f"cannot read {path}: it has no safetensors header") from None


def stored_shapes(source: ModelSource) -> dict[str, Shape | None]:
    """By name. It downloads no weights, and a shape that cannot be had without is None. Empty if no name can."""
    at_hand, unread = source.weight_files_at_hand(), list[str]()

    def shapes_in(filename: str) -> dict[str, Shape]:
        try:
            if filename in at_hand:
                with open(at_hand[filename], "rb") as file:
                    return {name: tuple(tensor["shape"]) for name, tensor in read_header(file).items()}
            if os.path.isdir(source.name) or unread:  # a hub that is down is not waited for again
                raise FileNotFoundError("it is not on this host")
            from huggingface_hub import parse_safetensors_file_metadata as fetch_header

            header = fetch_header(source.name, filename, revision=source.revision or None)
            return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}
        except Exception as error:  # the hub's client raises its own errors and its HTTP library's
            unread.append(f"{filename} ({str(error).strip().partition(chr(10))[0]})")
            return {}

    listed = source.weight_map()
    shapes: dict[str, Shape | None] = dict.fromkeys(listed)
    with ThreadPoolExecutor(READERS) as readers:
        for found in readers.map(shapes_in, source.weight_filenames()):
            shapes |= {name: shape for name, shape in found.items() if name in listed or not listed}
            if unlisted := sorted(found.keys() - shapes.keys()):
                log.warning("the index omits %d stored tensors, which are not loaded: %r", len(unlisted), unlisted[:6])
    if unread:
        log.info("%d weight files, such as %s, are checked only by the workers that load them", len(unread), unread[0])
    return shapes
