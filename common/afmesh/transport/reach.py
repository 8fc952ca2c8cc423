"""Decides whether a link's slots lie in GPU memory.

If nothing can fetch them from there directly, they lie in pinned host memory, which kernels fill much faster than UCX
would stage them.
"""

import logging
from dataclasses import dataclass

from afmesh.runtime.hardware import is_mig
from afmesh.transport import cuda
from afmesh.transport.ucx import UcxWorker
from afmesh.v1.registry_pb2 import Member

log = logging.getLogger(__name__)

_ORDERED_FOR_OWNER = 100  # CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
_FLUSHED_BY_HOST = 1  # CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST


@dataclass(frozen=True)
class Reach:
    """The ways in which UCX may bring rows into a worker's GPU memory."""

    nic: bool = False  # GPUDirect RDMA
    ipc: bool = False  # from another process of this host
    flushes: bool = False  # the NIC's writes need a flush before a kernel reads them

    @classmethod
    def find(cls, ucx: UcxWorker) -> "Reach":
        """For the current GPU."""
        ordered = cuda.attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") >= _ORDERED_FOR_OWNER  # an A100's are not
        can_flush = cuda.attribute("GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS") & _FLUSHED_BY_HOST
        if ucx.gpu_direct and (ordered or can_flush):
            return cls(True, ucx.cuda_ipc, not ordered)
        if ucx.ports:
            cause = "this GPU cannot order a NIC's writes" if ucx.gpu_direct else "UCX cannot register GPU memory"
            log.warning("no GPUDirect RDMA, as %s: frames between hosts pass through host memory", cause)
        return cls(ipc=ucx.cuda_ipc and not ucx.gpu_direct)  # which UCX might choose within a host too

    def in_gpu_memory(self, me: Member, peer: Member, shortcut: bool) -> bool:
        if not (me.gpu and peer.gpu):
            return False
        by_nic = self.nic and peer.gpu_direct
        if me.host != peer.host:
            return by_nic
        if me.gpu != peer.gpu and (is_mig(me.gpu) or is_mig(peer.gpu)):
            return False  # CUDA IPC does not cross MIG instances
        return shortcut or self.ipc or by_nic
