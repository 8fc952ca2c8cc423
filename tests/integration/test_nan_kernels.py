"""In every backend, a NaN reaches its own sequence's last token, whose logits then show it, and no other sequence."""

import pytest
import torch

from afmesh.kernels import fp8
from afmesh.kernels.cpu.panels import PanelKernels
from afmesh.kernels.reference import Kernels
from afmesh.kernels.rows import routed_buffers
from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import Gate, Rotary
from afmesh.spec.model import Gating
from afmesh.spec.rows import RowFormat
from support.paging import paged_batch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[Kernels, PanelKernels, TritonKernels])
def kernels(request):
    with torch.device(TRITON_DEVICE if request.param is TritonKernels else "cpu"):
        yield request.param()


@pytest.mark.parametrize("narrow", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["", "fp8"])
@pytest.mark.parametrize("head", [0, 1], ids=["key", "value"])
def test_attention_carries_it_to_the_last_token(kernels, head, narrow):
    """Triton's interpreter reads FP8's NaN as a number."""
    device = torch.get_default_device()
    batch, slots = paged_batch([(1, 1), (1, 1), (40, 40), (20, 20)], device=device)
    cache = torch.full((2, 1, slots, 32), torch.nan).to(fp8.DTYPE if narrow else torch.float32)  # as others left it
    q, kv = torch.randn(62, 2, 32), torch.randn(62, 2, 32)
    kv[[0, 5], head, 3] = torch.nan
    kernels.rotate_and_store(q, kv, None, 1e-6, Rotary(torch.randn(64, 32)), cache, batch)
    last = kernels.attend(q, cache, batch, 0.2, 32)[batch.starts[1:] - 1]
    assert last.isnan().flatten(1).any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    "rule", [Gating(renormalize=True), Gating(sigmoid=True, groups=3, top_groups=2, group_top_k=2)], ids=["", "groups"]
)
def test_it_chooses_valid_experts_and_stays_in_its_row(kernels, rule):
    experts, top_k, device = 12, 3, torch.get_default_device()
    stacks = [kernels.stack(torch.randn(experts, *shape) / 8) for shape in ((64, 32), (32, 32))]

    def run(hidden, logits):
        routed = routed_buffers(RowFormat(32, top_k, "float32"), len(hidden), device)
        routed.hidden.copy_(hidden)
        kernels.gate(logits, torch.tensor([len(hidden)], dtype=torch.int32), Gate(rule, experts, top_k), routed)
        assert [len(set(chosen) & set(range(experts))) for chosen in routed.experts.tolist()] == [top_k] * len(hidden)
        parts = kernels.experts(routed, *stacks, torch.zeros(2, experts, dtype=torch.int64))
        return kernels.sum_choices(parts, routed.experts)

    hidden, logits = torch.randn(12, 32), torch.randn(12, experts)
    expected = run(hidden, logits)
    for row, value in zip((1, 5, 9), (torch.nan, torch.inf, -torch.inf), strict=True):
        hidden[row] = logits[row] = logits[row + 2, ::5] = value
    torch.testing.assert_close(run(hidden, logits)[::2], expected[::2])
