"""The compiled loop's library, and the structures that it shares with Python. csrc/loop.h explains them."""

import ctypes
from ctypes import c_bool, c_double, c_int, c_int32, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.runtime.telemetry import CONTEXT_BYTES
from afmesh.spec.sizes import MAX_FRAMES

FRAMES_KEPT, VISITS_KEPT, TEXT = 2048, 8192, 160
State = IntEnum("State", "UNUSED OPENING READY FAILED", start=0)


def structure(*groups: tuple[Any, str]) -> Any:
    """Each group is a type, and the names of the next fields, which have it."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


Batch = structure((c_uint64, "done"), (c_int32, "to_host layer frames rows"), (c_uint64 * 3 * MAX_FRAMES, "table"))
Setup = structure(
    (c_void_p, "context worker set_context launch upload query flush cuda_context"),
    (c_int32, "news_fd work_fd"),
    (c_uint32, "frame_row_bytes reply_row_bytes first_layer layers lanes shards width"),
    (c_void_p, "first_shard"),
    (c_void_p * MAX_MICROBATCHES, "signals"),
    (c_void_p, "batch stream device_table graphs graph_rows"),
    (c_int32, "sizes"),
)
LinkSetup = structure(
    (ctypes.c_char_p, "address"),
    (c_uint64, "memory device_address key"),
    (c_uint32, "capacity lane peers_number skipped"),
    (c_bool, "on_gpu shortcut"),
)
Totals = structure((c_uint64, "frames batches tokens"), (c_double, "busy queue wire"), (c_uint64, "running"))
PastFrame = structure((c_uint64, "key"), (c_uint32, "step layer rows"), (c_double, "arrived began ended"))
Visit = structure(
    (c_uint8 * CONTEXT_BYTES, "context"),
    (c_uint32, "step frames tokens batch_frames"),
    (c_double, "began ended wire queue kernels"),
)

# Its calls are short, so they keep the GIL: taking it back would cost more than they do.
library = ctypes.PyDLL(str(Path(__file__).with_name("libloop.so")))
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments after a first pointer
    "start": (c_void_p, c_void_p),
    "stop": (None,),
    "error": (ctypes.c_char_p,),
    "signal": (None, c_void_p, c_uint64),
    "open": (c_int, c_void_p, c_void_p),
    "state": (c_int, c_int, c_void_p),
    "describe": (None, c_int, c_void_p, c_size_t),
    "fail": (None, c_int, ctypes.c_char_p),
    "close": (c_bool, c_int),
    "route": (None, c_int, c_int),
    "resize": (None, c_void_p),
    "routed": (c_bool, c_int),
    "begin": (None, c_int, c_uint32, ctypes.c_char_p, c_bool),
    "end": (c_double, c_int, c_uint32),
    "reload": (c_bool, c_void_p),
    "replace_graphs": (None, c_void_p),
    "spin": (None, c_bool),
    "totals": (None, c_void_p),
    "history": (c_int, c_void_p),
    "visits": (c_int, c_void_p),
    "arrive": (None, c_int, c_int, c_double, c_double),
    "answer": (None, c_int, c_double),
    "observe": (None, c_int, c_double),
    "decide": (None, c_int, c_int, c_void_p, c_double, c_void_p),
}
for _name, (_result, *_arguments) in _SIGNATURES.items():
    _call = getattr(library, f"afm_{_name}")
    _call.restype, _call.argtypes = _result, [c_void_p, *_arguments]
# This one waits, so it lets the GIL go.
await_batch = ctypes.CFUNCTYPE(c_bool, c_void_p, c_double)(("afm_await", library))
