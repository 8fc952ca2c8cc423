"""Sets UCX up for the loop, through ucxx, which knows where to find it."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.transport.native import FOLDER, ffi, pointer

# UCX reads these when it is loaded.
for _name, _value in {
    "UCX_MM_ERROR_HANDLING": "y",  # or endpoints that report errors quietly use TCP in place of shared memory
    "UCX_DEBUG_SIGNO": "0",  # or UCX swallows SIGHUP
    "UCX_HANDLE_ERRORS": "none",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_RNDV_SCHEME": "get_zcopy",  # receivers pull, so a peer that was given up cannot write to our memory
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # or, without NVLink, that pull is staged through the host, 8 KB at a time
    # A receiver keeps a peer's slots mapped after their link has closed, and so keeps that memory in use.
    # The limit is for each peer, and far above the links in use: to unmap one in a step would wait for that step.
    "UCX_CUDA_IPC_CACHE_MAX_REGIONS": str(4 * MAX_MICROBATCHES),
    "UCX_MAX_RNDV_RAILS": "2",  # a bonded port has two paths, and ucxx would allow one
    "UCX_RNDV_FRAG_MEM_TYPES": "host",  # ucxx would let UCX stage in 512 MiB of GPU memory that nobody has set aside
    "UCX_LOG_LEVEL": "error",
    "UCXX_LOG_LEVEL": "FATAL",  # every failure reaches us from the loop, and is logged with its peer
}.items():
    os.environ.setdefault(_name, _value)
_CHOSEN_THRESHOLD = os.environ.get("UCX_RNDV_THRESH")  # before ucxx sets its own

from ucxx._lib import libucxx  # noqa: E402

# It is linked to whichever UCX is loaded. cffi would unload it as Python ends, while a loop may still run.
library = ffi.dlopen(str(FOLDER / "libloop.so"), os.RTLD_NOW | os.RTLD_NODELETE)

_FEATURES = libucxx.Feature.AM, libucxx.Feature.WAKEUP
_RDMA_TRANSPORTS = "rc_", "dc_", "srd"  # how the names of those begin that can read a peer's memory


def version() -> str:
    return ".".join(map(str, libucxx.get_ucx_version()))


def resources() -> list[str]:
    """Each transport that UCX has here, with its device, as in "tcp/eth0". Nothing listens meanwhile."""
    return _resources(libucxx.UCXContext({"NET_DEVICES": "all"}, _FEATURES))


def _resources(context: libucxx.UCXContext) -> list[str]:
    return re.findall(r"^#\s+resource .* (\S+/\S+)\s*$", context.info, re.MULTILINE)


def rdma_ports(resources: Iterable[str]) -> list[str]:
    """The devices, such as "mlx5_0:1", on which these resources have RDMA."""
    return sorted({name.partition("/")[2] for name in resources if name.startswith(_RDMA_TRANSPORTS)})


def printed(print_to: Callable[[Any], object]) -> str:
    """What a call of UCX's writes to a C stream."""
    text = ffi.new("char[16384]")
    with ffi.gc(library.fmemopen(text, len(text) - 1, b"w"), library.fclose) as stream:
        print_to(stream)
    return str(ffi.string(text), errors="replace")


class Endpoint(NamedTuple):
    description: str  # in UCX's words

    def transports(self, uses: str = "am|rma_bw") -> list[str]:
        """What carries its messages, such as "tcp/eth0"."""
        lanes = re.findall(r"lane\[\d+\]:\s+\d+:(\S+)\.\d+ (.*)", self.description)
        return list(dict.fromkeys(name for name, rest in lanes if re.search(rf"\b({uses})\b", rest)))

    def pulls_by_nic(self) -> bool:
        """Whether only a NIC fetches its rows. With no lane to pull on, UCX stages them through messages."""
        pulling = self.transports("rma_bw")
        return bool(pulling) and all(name.startswith(_RDMA_TRANSPORTS) for name in pulling)


class UcxWorker:
    def __init__(self, devices: str, on_gpu: bool) -> None:
        # Host data below the threshold goes out with its bell, which saves a round trip.
        os.environ["UCX_RNDV_THRESH"], os.environ["UCX_NET_DEVICES"] = _CHOSEN_THRESHOLD or "262144", devices
        self.context = libucxx.UCXContext({}, _FEATURES)
        self.worker = libucxx.UCXWorker(self.context)
        self.address: bytes = self.worker.address.tobytes()
        own = _resources(self.context)
        self.ports = rdma_ports(own)
        self.cuda_ipc = any(name.startswith("cuda_ipc/") for name in own)
        # Whether its NICs can reach this worker's GPU memory. A NIC's memory domain is named like its card.
        cards = {port.partition(":")[0] for port in self.ports}
        has_cuda = on_gpu and any(name.startswith("cuda_copy/") for name in own)
        self.gpu_direct = bool(has_cuda and cards and cards <= self.domains_for("cuda"))

    def domains_for(self, memory_type: str) -> set[str]:
        """The memory domains on which UCX registers memory of this type, when it is made to try."""
        text = printed(partial(library.ucp_mem_print_info, f"2m,{memory_type}".encode(), pointer(self.context.handle)))
        return set(" ".join(re.findall(r"registered on:(.*)", text)).split())
