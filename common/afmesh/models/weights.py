"""Reads just the asked-for parts of tensors, from safetensors files, or makes up dummy ones."""

import ctypes
import functools
import hashlib
import logging
import math
import operator
import re
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from afmesh.runtime.errors import StartupError
from afmesh.spec.fingerprint import Fingerprint, sample_checkpoint
from afmesh.spec.formats import ALL_FP8, UNQUANTIZED, Format, Quantization, squeezed
from afmesh.spec.headers import tensor_names
from afmesh.spec.model import ModelSpec, TensorNames
from afmesh.spec.quantization import converted
from afmesh.spec.source import ModelSource
from afmesh.spec.tensors import EMBEDDINGS, HEAD, names_in, stored_name, tables_in

log = logging.getLogger(__name__)

Part = int | slice
T = TypeVar("T")
FLOATS = torch.float32, torch.float16, torch.bfloat16
_READERS = 6


class Weights(ABC):
    def __init__(self, dtype: torch.dtype, device: torch.device, conversion: Quantization = UNQUANTIZED) -> None:
        self.dtype = dtype
        self.device = device
        self.conversion = conversion  # for whoever reads the layers' matrices
        self.has_packed = conversion.has_packed  # whether any are stored in 4 bits, or converted to that

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], *part: Part, dtype: torch.dtype | None = None) -> Tensor:
        """`tensor[part]`, contiguous, on the device, by default in the model's dtype. `shape` is the whole tensor's."""

    def read_stored(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype], *part: Part) -> Tensor:
        """A piece of a quantized matrix, in whichever of `dtypes` it has. Its shape may lack sizes of one."""
        raise NotImplementedError

    def stored_as(self, name: str) -> torch.dtype | None:
        """A tensor's stored dtype if it is bfloat16, which some kernels read as it is. Otherwise None."""
        return None

    def stored_format(self, name: str) -> Format | None:
        return None

    def target_format(self, name: str) -> Format | None:
        """To which a matrix is converted."""
        return self.conversion.format_of(name)

    def names(self, spec: ModelSpec) -> TensorNames:
        return spec.names

    def tables(self, spec: ModelSpec) -> tuple[Tensor, Tensor]:
        """The embeddings and the output head, which are one tensor if they are tied."""
        embeddings = self.read(EMBEDDINGS, shape := (spec.vocab_size, spec.hidden_size))
        return embeddings, embeddings if spec.tied_embeddings else self.read(HEAD, shape)

    def in_order(self, reads: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Their results. They may run side by side."""
        return (read() for read in reads)

    def release(self) -> None:  # noqa: B027
        """Lets go of whatever reading has held on to."""

    def forget(self) -> None:
        """For reading that no fingerprint will cover: lets go of that too."""
        self.release()
        _trim_heap()

    def take_fingerprint(self, holder: str) -> Fingerprint:
        """Of the files, and of every value read since the previous call. `holder` says what those were for."""
        return {}

    def each_layer(self, layers: range) -> Iterator[int]:
        """Iterates over layers being loaded, showing progress."""
        shown = time.monotonic()
        for done, layer in enumerate(layers, 1):
            yield layer
            self.release()
            if time.monotonic() - shown > 2 or done == len(layers):
                log.info("loaded %d of %d layers", done, len(layers))
                shown = time.monotonic()
        _trim_heap()


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep what repacking has let go
        trim(0)


class Checkpoint(Weights):
    def __init__(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, conversion: Quantization = UNQUANTIZED
    ) -> None:
        super().__init__(dtype, device, conversion)
        self._source = source
        self._map = source.weight_map()
        self._spec = source.spec()
        self.has_packed |= self._spec.quantization.has_packed
        self._paths: dict[str | None, Path] = {}
        self._open: dict[Path, Any] = {}
        self._sums: dict[str, int] = {}  # by the tensor and the part of it that was read

    @functools.cached_property
    def _listed(self) -> Collection[str]:
        return tensor_names(self._source)

    @functools.cached_property
    def _names(self) -> TensorNames:
        return self.names(self._spec)

    def names(self, spec: ModelSpec) -> TensorNames:
        return names_in(spec, self._listed)

    def tables(self, spec: ModelSpec) -> tuple[Tensor, Tensor]:
        """As in transformers, what is stored counts for more than the config's word that they are tied."""
        if not spec.tied_embeddings or HEAD not in (stored := tables_in(spec, self._listed)):
            return super().tables(spec)
        tables = [self.read(name, (spec.vocab_size, spec.hidden_size)) for name in stored]
        if torch.equal(tables[0], tables[-1]):
            return tables[0], tables[0]
        log.warning("config.json ties the output head to the embeddings, but the stored one differs, and is used")
        return tables[0], tables[1]

    def _stored(self, name: str) -> Any:
        name = stored_name(self._names, name)
        if (filename := self._map.get(name)) not in self._paths:  # the hub's client is slow to find a file
            self._paths[filename] = self._source.weight_file(self._map, name)
        path = self._paths[filename]
        try:
            if path not in self._open:
                self._open[path] = safe_open(path, framework="pt")
            return self._open[path].get_slice(name)
        except SafetensorError as error:
            raise StartupError(f"cannot read {name} from {path}: {error}") from None

    def stored_as(self, name: str) -> torch.dtype | None:
        return torch.bfloat16 if self._stored(name).get_dtype() == "BF16" else None

    def stored_format(self, name: str) -> Format | None:
        return self._spec.quantization.stored_format(stored_name(self._names, name), self._listed)

    def _view(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype], *part: Part, exactly: bool = False
    ) -> Tensor:
        """Copy it: a view would keep the whole file mapped. `exactly`: sizes of one count in the shape."""
        stored = self._stored(name)
        if (found := tuple(stored.get_shape())) == shape:
            values: Tensor = stored[part or slice(None)]
        elif not exactly and squeezed(found) == squeezed(shape):
            values = stored[...].view(shape)[part]
        else:
            raise StartupError(f"{name} has shape {found}, but config.json implies {shape}")
        if values.dtype not in dtypes:
            raise StartupError(f"{name} is stored as {stored.get_dtype()}, which is not supported for this tensor")
        self._sums[f"{name}{part}"] = _checksum(values)
        return values

    def read(self, name: str, shape: tuple[int, ...], *part: Part, dtype: torch.dtype | None = None) -> Tensor:
        values = self._view(name, shape, FLOATS, *part, exactly=True)
        return values.to(self.device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def read_stored(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype], *part: Part) -> Tensor:
        return self._view(name, shape, dtypes, *part).to(self.device, copy=True, memory_format=torch.contiguous_format)

    def in_order(self, reads: Iterable[Callable[[], T]]) -> Iterator[T]:
        """For a GPU they do, as one thread maps, sums and copies only a GB or two a second."""
        if self.device.type != "cuda":
            return super().in_order(reads)
        stream = torch.cuda.current_stream(self.device)
        with ThreadPoolExecutor(_READERS, "reader", torch.cuda.set_stream, (stream,)) as readers:
            return readers.map(operator.call, reads)

    def release(self) -> None:
        self._open.clear()  # mapped pages count as this process's memory until the file is closed

    def forget(self) -> None:
        self._sums.clear()
        super().forget()

    def take_fingerprint(self, holder: str) -> Fingerprint:
        sums, self._sums = sorted(self._sums.items()), {}
        parts, values = (hashlib.sha256(repr(what).encode()).hexdigest() for what in ([p for p, _ in sums], sums))
        # Devices may cut the same tensors differently, and then their sums say nothing of each other.
        return sample_checkpoint(self._source) | {f"checksum of {holder} ({parts[:12]})": values}


def _checksum(values: Tensor) -> int:
    """The sum of its bytes, in words as wide as its rows allow. That runs at the speed of memory."""
    rows = values.view(torch.uint8).numpy()
    words = rows.view(f"u{math.gcd(rows.shape[-1], 8)}")
    return int(np.add.reduce(words, axis=None, dtype=np.uint64))


class DummyWeights(Weights):
    """Made-up weights that are the same in every process, and that spread tokens over the experts.

    With ordinary random weights the layers drown the embeddings, all tokens come to look alike, and a few
    experts get them all: timings would be far too good. Here each layer adds little, so tokens stay distinct.
    """

    _POOL = 4_194_301  # a prime, so that the rows of a tensor longer than the pool do not repeat

    def __init__(
        self, dtype: torch.dtype, device: torch.device, convert_to_fp8: bool = False, like: ModelSpec | None = None
    ) -> None:
        """With `like`, matrices get the formats that it has, if kernels can read those."""
        formats = like.quantization.as_held(fp8=True) if like else UNQUANTIZED
        super().__init__(dtype, device, ALL_FP8 if convert_to_fp8 else formats)
        self._names = like.names if like else TensorNames()
        pool = torch.randn(self._POOL, generator=torch.Generator().manual_seed(0))
        self._pool = pool.to(device, dtype).repeat(2)

    def target_format(self, name: str) -> Format | None:
        return self.conversion.format_of(stored_name(self._names, name))

    def read(self, name: str, shape: tuple[int, ...], *part: Part, dtype: torch.dtype | None = None) -> Tensor:
        if re.search(r"(norm(_\d)?\.weight|scale|scalar)$", name):
            return torch.ones(shape, dtype=dtype or self.dtype, device=self.device)[part]
        scale = 1.0 if "embed_tokens" in name else shape[-1] ** -0.5
        if any(word in name for word in ("o_proj", "out_proj", "down_proj", "output_linear", ".w2.", "bias")):
            scale *= 0.05
        if part and isinstance(part[0], int):  # one expert of a stack
            name, shape, part = f"{name}.{part[0]}", shape[1:], part[1:]
        start, count = zlib.crc32(name.encode()) % self._POOL, math.prod(shape)
        values = self._pool[start : start + self._POOL]
        if count > self._POOL:
            values = values.repeat(-(-count // self._POOL))
        return (values[:count].view(shape)[part] * scale).contiguous().to(dtype or self.dtype)


def open_weights(
    source: ModelSource, load_format: str, dtype: str, device: torch.device, quantization: str = ""
) -> Weights:
    spec = converted(stored := source.spec(), quantization)
    if load_format == "dummy":
        return DummyWeights(getattr(torch, dtype), device, like=spec)
    return Checkpoint(source, getattr(torch, dtype), device, UNQUANTIZED if spec is stored else spec.quantization)
