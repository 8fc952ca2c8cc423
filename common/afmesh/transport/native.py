"""The compiled loop's library, and the structures that it shares with Python. csrc/api.h explains them."""

import ctypes
from ctypes import c_bool, c_char, c_char_p, c_double, c_int, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum

from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.runtime.telemetry import CONTEXT_BYTES
from afmesh.spec.sizes import MAX_FRAMES
from afmesh.transport import ucx  # noqa: F401  The library is linked to whichever UCX this has loaded
from afmesh.transport.binding import load, structure

VISITS_KEPT, TEXT, MAX_LAYERS = 8192, 160, 1024
State = IntEnum("State", "UNUSED OPENING READY FAILED", start=0)

Batch = structure((c_uint64, "done"), (c_int32, "to_host layer frames rows"), (c_uint64 * 3 * MAX_FRAMES, "table"))
Setup = structure(
    (c_void_p, "context worker"),
    (c_int32, "news_fd work_fd wake_fd frame_row_bytes reply_row_bytes first_layer layers"),
    (c_bool, "spins"),
    (c_void_p, "gpu set_context launch upload query flush"),
    (c_uint32, "lanes shards width"),
    (c_void_p * MAX_MICROBATCHES, "signals"),
    (c_void_p, "first_shard batch stream device_table graphs graph_rows"),
    (c_int32, "sizes"),
)
Status = structure((c_char * TEXT, "error"), (c_uint64, "frames batches tokens running"), (c_double, "busy queue wire"))
LinkSetup = structure(
    (c_char_p, "address"),
    (c_uint64, "memory device_address key"),
    (c_uint32, "capacity lane peers_number skipped"),
    (c_bool, "on_gpu shortcut"),
)
LinkStatus = structure((c_int, "state"), (c_char * TEXT, "failure"))
PastFrame = structure((c_uint64, "key"), (c_uint32, "step layer rows"), (c_double, "arrived began ended"))
Visit = structure(
    (c_uint8 * CONTEXT_BYTES, "context"),
    (c_uint32, "step frames tokens batch_frames"),
    (c_double, "began ended wire queue kernels"),
)

library = load(
    "libloop.so",
    start=[c_void_p], configure=[None, c_void_p], status=[Status], stop=[None], signal=[None, c_void_p, c_uint64],
    open=[c_int, c_void_p], link=[LinkStatus, c_int], describe=[None, c_int, c_void_p], fail=[None, c_int, c_char_p],
    close=[c_bool, c_int], route=[None, c_int, c_int], routed=[c_bool, c_int], end=[c_double, c_int, c_uint32],
    begin=[None, c_int, c_uint32, c_char_p, c_bool], history=[c_int, c_void_p], visits=[c_int, c_void_p],
    confine=[c_int, c_char_p, ctypes.c_size_t, c_bool],
)  # fmt: skip
ucx_error = ctypes.PYFUNCTYPE(c_char_p, c_int)(("ucs_status_string", library))
await_batch = ctypes.CFUNCTYPE(c_bool, c_void_p, c_double)(("afm_await", library))  # this one lets the GIL go
