"""Which port a worker takes, what it reads from UCX, and where a link's slots lie, on made-up hosts."""

from types import SimpleNamespace

import pytest
from cuda.bindings.driver import CUflushGPUDirectRDMAWritesOptions as Flushing
from cuda.bindings.driver import CUGPUDirectRDMAWritesOrdering as Ordering

from afmesh.runtime.errors import StartupError
from afmesh.transport import cuda, ucx
from afmesh.transport.devices import choose_devices, rdma_ports
from afmesh.transport.reach import Reach
from afmesh.v1.registry_pb2 import Member
from support.sysfs import add_card, add_device, add_gpu

NICS = {"lo": ["127.0.0.1"], "eth1": ["192.0.2.7"]}
A, B = "pci0000:00/0000:00:01.0/0000:01:00.0", "pci0000:80/0000:80:01.0/0000:81:00.0"  # two PCIe switches


def choose(sysfs, gpu="", asked=None, host="192.0.2.7", usable=None):
    return choose_devices(asked, host, gpu, NICS, sysfs, lambda: list(rdma_ports(sysfs)) if usable is None else usable)


def ports_of(sysfs, gpus):
    return [choose(sysfs, gpu).removesuffix(",eth1") for gpu in gpus]


def test_the_nearest_active_port(tmp_path):
    assert choose(tmp_path) == "eth1"
    first, second = add_gpu(tmp_path, f"{A}/0000:02:00.0"), add_gpu(tmp_path, f"{B}/0000:82:00.0", 1)
    add_card(tmp_path, "mlx5_0", f"{A}/0000:03:00.0")
    add_card(tmp_path, "mlx5_1", f"{B}/0000:83:00.0", 1, "1: DOWN")
    add_card(tmp_path, "mlx5_2", f"{B}/0000:84:00.0", 1)
    assert [choose(tmp_path, gpu) for gpu in (first, second, "")] == ["mlx5_0:1,eth1", "mlx5_2:1,eth1", "mlx5_0:1,eth1"]
    assert choose(tmp_path, second, host="127.0.0.1") == "lo"
    assert choose(tmp_path, second, asked="mlx5_0:1") == "mlx5_0:1"
    with pytest.raises(StartupError, match="eth9 does not exist here; choose from mlx5_0:1, mlx5_2:1, lo, eth1"):
        choose(tmp_path, asked="eth9")


def test_only_ports_on_which_ucx_has_rdma(tmp_path, caplog):
    gpu = add_gpu(tmp_path, f"{A}/0000:02:00.0")
    add_card(tmp_path, "mlx5_0", f"{A}/0000:03:00.0")
    add_card(tmp_path, "mlx5_1", f"{B}/0000:83:00.0", 1)
    assert choose(tmp_path, gpu, usable=[]) == "eth1"
    assert "no RDMA on mlx5_0:1, mlx5_1:1" in caplog.text
    assert choose(tmp_path, gpu, usable=["mlx5_1:1"]) == "mlx5_1:1,eth1"
    with pytest.raises(StartupError, match="mlx5_0:1 has no RDMA in this UCX"):
        choose(tmp_path, asked="mlx5_0:1", usable=[])


@pytest.mark.parametrize("name", ["mlx5_", "mlx5_bond_"])
@pytest.mark.parametrize(("gpus", "expected"), [(2, [0, 1, 2, 3]), (3, [0, 1, 0, 2, 3, 2])])
def test_gpus_under_one_switch_spread_over_its_ports(tmp_path, name, gpus, expected):
    found = []
    for node, switch in enumerate((A, B)):
        found += [add_gpu(tmp_path, f"{switch}/0000:{node}{index}:10.0", node) for index in range(gpus)]
        add_device(tmp_path, f"{switch}/0000:{node}0:10.1", node, "0x068000", "0x10de")  # an NVSwitch is no GPU
        for index in range(2):
            add_card(tmp_path, f"{name}{2 * node + index}", f"{switch}/0000:{node}{index}:11.0", node)
    assert ports_of(tmp_path, found) == [f"{name}{index}:1" for index in expected]


def test_spreading_takes_another_card_before_a_second_port_and_never_a_slower_one(tmp_path):
    gpus = [add_gpu(tmp_path, f"{A}/0000:1{index}:00.0") for index in range(4)]
    add_card(tmp_path, "mlx5_0", f"{A}/0000:20:00.0", gigabits=2.5)
    add_card(tmp_path, "mlx5_1", f"{A}/0000:21:00.0", ports=2)
    add_card(tmp_path, "mlx5_2", f"{A}/0000:22:00.0")
    assert ports_of(tmp_path, gpus) == ["mlx5_1:1", "mlx5_2:1", "mlx5_1:2", "mlx5_2:1"]


def test_a_gpu_with_a_choice_yields_to_one_without(tmp_path):
    gpus = [add_gpu(tmp_path, "pci0000:00/0000:00:00.0"), add_gpu(tmp_path, f"{A}/0000:02:00.0")]
    add_card(tmp_path, "mlx5_0", f"{A}/0000:03:00.0")
    add_card(tmp_path, "mlx5_1", "pci0000:00/0000:00:02.0")
    assert ports_of(tmp_path, gpus) == ["mlx5_1:1", "mlx5_0:1"]


def test_rdma_among_ucxs_resources():
    resources = ["tcp/ib0", "cuda_ipc/cuda", "rc_verbs/mlx5_bond_0:1", "dc_mlx5/mlx5_bond_0:1", "ud_verbs/mlx5_1:1"]
    assert ucx.rdma_ports([*resources, "srd/rdmap0s6:1"]) == ["mlx5_bond_0:1", "rdmap0s6:1"]


BOND = "rc_mlx5/mlx5_bond_0:1"


@pytest.mark.parametrize(
    ("lanes", "transports", "by_nic"),
    [
        ({f"{BOND}.0": "rma_bw#0 am wireup{ud_mlx5/mlx5_bond_0:1}", f"{BOND}.1": "rma_bw#1"}, [BOND], True),
        ({f"{BOND}.0": "am am_bw#0", "tcp/eth0.100.0": "keepalive"}, [BOND], False),
        ({"sysv/memory.0": "am am_bw#0", "cuda_ipc/cuda.0": "rma_bw#0"}, ["sysv/memory", "cuda_ipc/cuda"], False),
        ({f"{BOND}.0": "rma_bw#1 am", "cuda_ipc/cuda.0": "rma_bw#0"}, [BOND, "cuda_ipc/cuda"], False),
        ({"tcp/eth0.100.0": "rma_bw#0 am"}, ["tcp/eth0.100"], False),
    ],
)
def test_an_endpoints_lanes(lanes, transports, by_nic):
    description = "".join(
        f"#                 lane[{index}]: {index + 9:2d}:{name} md[4]  -> md[4]/ib/sysdev[255] seg 8256 {uses}\n"
        for index, (name, uses) in enumerate(lanes.items())
    )
    endpoint = ucx.Endpoint(description)
    assert (endpoint.transports(), endpoint.pulls_by_nic()) == (transports, by_nic)


@pytest.mark.parametrize(
    ("gpu_direct", "ordering", "flushing", "reach"),
    [
        (True, Ordering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 0, Reach(nic=True, ipc=True)),
        (True, 0, Flushing.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, Reach(nic=True, ipc=True, flushes=True)),
        (True, 0, Flushing.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS, Reach()),
        (False, 0, 0, Reach(ipc=True)),
    ],
)
def test_a_nic_writes_to_gpu_memory_only_if_kernels_will_see_it(
    monkeypatch, caplog, gpu_direct, ordering, flushing, reach
):
    attributes = {"GPU_DIRECT_RDMA_WRITES_ORDERING": ordering, "GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS": flushing}
    monkeypatch.setattr(cuda, "attribute", attributes.get)
    assert Reach.find(SimpleNamespace(gpu_direct=gpu_direct, cuda_ipc=True, ports=["mlx5_0:1"])) == reach
    assert ("no GPUDirect RDMA" in caplog.text) != reach.nic


@pytest.mark.parametrize(
    ("reach", "gpu", "peer", "shortcut", "expected"),
    [
        (Reach(ipc=True), "GPU-a", Member(host="far", gpu="GPU-b", gpu_direct=True), True, False),
        (Reach(nic=True), "GPU-a", Member(host="far", gpu="GPU-b"), True, False),
        (Reach(nic=True), "MIG-a", Member(host="far", gpu="MIG-b", gpu_direct=True), True, True),
        (Reach(ipc=True), "GPU-a", Member(host="here"), True, False),
        (Reach(), "", Member(host="here", gpu="GPU-b"), True, False),
        (Reach(ipc=True), "GPU-a", Member(host="here", gpu="GPU-b"), False, True),
        (Reach(), "GPU-a", Member(host="here", gpu="GPU-b"), True, True),
        (Reach(), "GPU-a", Member(host="here", gpu="GPU-b"), False, False),
        (Reach(ipc=True), "MIG-a", Member(host="here", gpu="MIG-a"), True, True),
        (Reach(ipc=True), "GPU-a", Member(host="here", gpu="MIG-b"), True, False),
    ],
)
def test_where_slots_lie(reach, gpu, peer, shortcut, expected):
    assert reach.in_gpu_memory(Member(host="here", gpu=gpu), peer, shortcut) == expected
