"""Chooses the network devices that UCX may use. Left alone, it would listen on all of them."""

import os
from pathlib import Path

import psutil

from afmesh.runtime import network
from afmesh.runtime.errors import StartupError

SYSFS = Path("/sys")


def interfaces() -> dict[str, list[str]]:
    """The addresses of each network interface that is up."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return {name: [item.address for item in found] for name, found in psutil.net_if_addrs().items() if name in up}


def rdma_ports(sysfs: Path) -> dict[str, Path]:
    """Each active RDMA port, by UCX's name for it, with its card's place in the PCI tree."""
    return {
        f"{state.parents[2].name}:{state.parent.name}": (state.parents[2] / "device").resolve()
        for state in sorted(sysfs.glob("class/infiniband/*/ports/*/state"))
        if "ACTIVE" in state.read_text()
    }


def choose_devices(asked: str | None, host: str, gpu_pci: str, nics: dict[str, list[str]], sysfs: Path = SYSFS) -> str:
    """The interface that has this worker's address, after the RDMA port nearest to its GPU, if there is one."""
    ports = rdma_ports(sysfs)
    if asked:
        known = [*ports, *nics]
        if wrong := [name for name in asked.split(",") if name not in known]:
            raise StartupError(f"--net-device {', '.join(wrong)} does not exist here; choose from {', '.join(known)}")
        return asked
    if network.is_loopback(host):
        return "lo"
    interface = next((name for name, addresses in nics.items() if host in addresses), None)
    if interface is None:
        raise StartupError(f"no interface has the address {host}; pass --net-device, one of {', '.join(nics)}")
    return f"{nearest_port(gpu_pci, ports, sysfs)},{interface}" if ports else interface


def nearest_port(gpu_pci: str, ports: dict[str, Path], sysfs: Path) -> str:
    gpu = (sysfs / "bus/pci/devices" / gpu_pci).resolve()

    def nearness(port: str) -> tuple[int, bool]:
        shared_bridges = len(Path(os.path.commonpath([gpu, ports[port]])).parts)
        return shared_bridges, numa_node(gpu) == numa_node(ports[port])

    return max(ports, key=nearness)


def numa_node(device: Path) -> str:
    node = device / "numa_node"
    return node.read_text() if node.exists() else ""
