"""Opens a link, by messages in hex on its standard streams, and crashes while UCX copies its first frame."""

import ctypes
import mmap
import os
import resource
import time

from afmesh.spec.rows import RowFormat, label
from afmesh.transport.outbound import Outbound
from afmesh.v1.ffn_pb2 import LinkAccept

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sidecar = Outbound(RowFormat(64, 2, "float32"), "lo", False, os.eventfd(0), 1, [range(1)] * 4)
    slots, request = sidecar.request(64, False, False)
    print(request.SerializeToString().hex(), flush=True)
    link = sidecar.connect(slots, 0, LinkAccept.FromString(bytes.fromhex(input())))
    while not link.ready():
        time.sleep(0.01)
    sidecar.route(0, 0, link)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(slots.address), mmap.PAGESIZE, 0) == 0
    sidecar.begin(0, 1, b"", True)
    sidecar.ring(0, label(1, 2), [8])
    time.sleep(30)
