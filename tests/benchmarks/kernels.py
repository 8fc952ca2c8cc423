"""The expert and attention kernels against memory bandwidth and torch's grouped product."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from afmesh.kernels.triton.kernels import TritonKernels
from afmesh.kernels.types import PAGE, PagedBatch, Routed
from benchmarks.shapes import EXPERT_BYTES, SPEC
from benchmarks.timing import copy_bandwidth, microseconds

KERNELS, HEADS = TritonKernels(), SPEC.attention
randn = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
arange = partial(torch.arange, device="cuda", dtype=torch.int32)


@cache
def expert_weights():
    hidden, width = SPEC.hidden_size, SPEC.expert_width
    return [
        (randn(SPEC.experts, 2 * width, hidden) * hidden**-0.5, randn(SPEC.experts, hidden, width) * width**-0.5)
        for _ in range(4)
    ]


@cache
def routed_tokens(tokens):
    weights, experts = torch.rand(tokens, SPEC.experts, device="cuda").topk(SPEC.top_k)
    return Routed(randn(tokens, SPEC.hidden_size), experts.int(), weights)


def time_experts(tokens):
    """The whole layer: sorting the tokens, both products, and the weighted sum."""
    routed, load = routed_tokens(tokens), torch.zeros(2, SPEC.experts, dtype=torch.int64, device="cuda")

    def layer(gate_up, down):
        KERNELS.sum_choices(KERNELS.experts(routed, gate_up, down, load), routed.experts)

    return microseconds(*(partial(layer, *weights) for weights in expert_weights()))


def time_grouped_mm(tokens):
    """Only the two products and SwiGLU, on tokens that are sorted already."""
    chosen = routed_tokens(tokens).experts.flatten()
    ends = chosen.bincount(minlength=SPEC.experts).cumsum(0).int()
    x = randn(len(chosen), SPEC.hidden_size)

    def layer(gate_up, down):
        gate, up = torch._grouped_mm(x, gate_up.mT, offs=ends).chunk(2, -1)
        torch._grouped_mm(F.silu(gate) * up, down.mT, offs=ends)

    return microseconds(*(partial(layer, *weights) for weights in expert_weights()))


def paged_batch(sequences, context, new=1):
    """Each sequence's last `new` tokens, with its pages scattered."""
    pages = torch.randperm(sequences * context // PAGE, device="cuda").int().view(sequences, -1)
    positions = arange(context - new, context)
    return PagedBatch(
        count=arange(1) + sequences * new,
        positions=positions.repeat(sequences),
        slots=(pages[:, positions // PAGE] * PAGE + positions % PAGE).flatten(),
        owners=arange(sequences).repeat_interleave(new),
        starts=arange(sequences + 1) * new,
        lengths=arange(sequences) * 0 + context,
        page_starts=arange(sequences) * (context // PAGE),
        pages=pages.flatten(),
        decodes=sequences if new == 1 else 0,
        prefills=0 if new == 1 else sequences,
    )


@cache
def attention_inputs(sequences, context, new):
    caches = [randn(2, HEADS.kv_heads, sequences * context, HEADS.head_dim) for _ in range(4 if sequences > 8 else 32)]
    return randn(sequences * new, HEADS.heads, HEADS.head_dim), caches, paged_batch(sequences, context, new)


def time_attention(sequences, context, new=1):
    q, caches, batch = attention_inputs(sequences, context, new)
    return microseconds(*(partial(KERNELS.attend, q, kv, batch, HEADS.scale, HEADS.head_dim) for kv in caches))


def time_cudnn(context, new):
    """Its causal mask suits only a whole prompt, so the earlier context takes a second call. Merging is not timed."""
    q, (k, v) = randn(1, HEADS.heads, new, HEADS.head_dim), randn(2, 1, HEADS.kv_heads, context, HEADS.head_dim)
    parts = [(slice(context - new, None), True)] + [(slice(context - new), False)] * (new < context)
    attend = partial(F.scaled_dot_product_attention, q, enable_gqa=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sum(microseconds(*[partial(attend, k[:, :, at], v[:, :, at], is_causal=own)] * 4) for at, own in parts)


def time_latent_attention(sequences, context, dtype):
    """DeepSeek-V3's."""
    q, batch = randn(sequences, 128, 576), paged_batch(sequences, context)
    caches = [randn(1, 1, sequences * context, 576).to(dtype) for _ in range(2)]
    return microseconds(*(partial(KERNELS.attend, q, latents, batch, 0.07, 512) for latents in caches))


def main():
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, copy bandwidth {bandwidth / 1e12:.2f} TB/s\n")
    print("| Expert layer, tokens | afmesh, us | `torch._grouped_mm`, us | Share of bandwidth |\n|---|---|---|---|")
    for tokens in (1, 16, 64, 128, 256, 512, 1024, 2048, 4096):
        ours, read = time_experts(tokens), len(routed_tokens(tokens).experts.unique()) * EXPERT_BYTES
        print(f"| {tokens} | {ours:.0f} | {time_grouped_mm(tokens):.0f} | {read / bandwidth / ours * 1e6:.0%} |")
    print("\n| Decode attention, sequences x context | us | Share of bandwidth |\n|---|---|---|")
    for sequences, context in ((1, 1024), (16, 1024), (64, 1024), (64, 4096)):
        ours, read = (
            time_attention(sequences, context),
            sequences * HEADS.traffic(context, 2),
        )
        print(f"| {sequences} x {context} | {ours:.0f} | {read / bandwidth / ours * 1e6:.0%} |")
    print("\n| Prefill attention, new tokens of a context | us | TFLOP/s | cuDNN's, unpaged |\n|---|---|---|---|")
    for new, context in ((2048, 2048), (8192, 8192), (2048, 16384)):
        ours, flops = time_attention(1, context, new), new * HEADS.flops(context - new // 2) / 1e6
        print(f"| {new} of {context} | {ours:.0f} | {flops / ours:.0f} | {flops / time_cudnn(context, new):.0f} |")
    print("\n| Latent attention's decode, 128 x 4096 | us | Memory floor, us |\n|---|---|---|")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        floor = 128 * 4096 * 576 * dtype.itemsize / bandwidth * 1e6
        print(f"| {dtype} | {time_latent_attention(128, 4096, dtype):.0f} | {floor:.0f} |")


if __name__ == "__main__":
    main()
