"""The KV pool's size, and the order in which its pages are used."""

import pytest

from afmesh.attention.kvcache.pages import PagePool
from afmesh.attention.kvcache.sizing import fit_pool, gpu_pool_bytes
from afmesh.kernels.types import PAGE
from afmesh.runtime.errors import StartupError
from afmesh.spec.families import read_spec
from afmesh.spec.pools import CacheBytes, pages_for, seats_for, window_span
from afmesh.v1.registry_pb2 import Member
from benchmarks.shapes import GPT_OSS_20B, QWEN3_5_35B_A3B, QWEN3_30B_A3B, SPEC

GIB = 1 << 30


def test_a_context_that_the_pool_cannot_hold_is_refused():
    with pytest.raises(StartupError, match=f"holds 10912 tokens.*to {20000 * 98304}"):
        fit_pool(SPEC, "bfloat16", GIB, 20000, 256, 2048)


def test_every_slot_of_a_pool_has_a_32_bit_number():
    (pages, _), _ = fit_pool(SPEC, "bfloat16", 1 << 50, 0, 256, 2048)
    assert pages * PAGE - 1 == 2**31 - 1


def test_unused_pages_cost_the_host_nothing():
    pool = PagePool(1 << 60)
    assert pool.allocate((), 3) == [0, 1, 2]
    assert pool.free == (1 << 60) - 3


def test_a_prefix_is_evicted_last_and_from_its_end():
    pool = PagePool(4)
    first, second, uncached = pages = pool.allocate((), 3)
    pool.cache(first, b"first"), pool.cache(second, b"second")
    pool.release(pages)
    assert pool.allocate([first], 4) is None
    assert pool.allocate((), 3) == [uncached, 3, second]
    assert (pool.lookup(b"first"), pool.lookup(b"second"), pool.free) == (first, None, 1)


def test_attention_workers_share_what_the_weights_leave():
    sharers = [Member(role="attention", gpu_bytes=4 * GIB)] * 2 + [Member(role="ffn", gpu_bytes=50 * GIB)]
    assert gpu_pool_bytes(80 * GIB, 22 * GIB, 0.9, sharers, GIB) == 7 * GIB
    assert gpu_pool_bytes(80 * GIB, 3 * GIB, 0.9, sharers, GIB) == 1.75 * GIB  # something else holds the rest
    with pytest.raises(StartupError, match="no GPU memory is left"):
        gpu_pool_bytes(80 * GIB, 22 * GIB, 0.7, sharers, GIB)


MISTRAL = QWEN3_30B_A3B | {"architectures": ["MistralForCausalLM"], "sliding_window": 4096}
KINDS = pytest.mark.parametrize("values", [GPT_OSS_20B, QWEN3_5_35B_A3B, MISTRAL], ids=["both", "states", "windows"])


@pytest.mark.parametrize(
    ("values", "size", "length"),
    [
        (GPT_OSS_20B, 12 * 2048 * (131072 + 144), 131072),  # half of the layers keep nine pages
        (QWEN3_5_35B_A3B, 10 * 2048 * 8192 + 4 * 30 * 4 * (32 * 128 * 128 + 3 * 8192), 8192),
        (MISTRAL, 98304 * (4096 + 16), 40960),
    ],
)
def test_the_least_pool_for_a_context(values, size, length):
    assert fit_pool(read_spec(values), "bfloat16", size, length, 256, 2048)[1] == length
    with pytest.raises(StartupError, match=f"to {size}$"):
        fit_pool(read_spec(values), "bfloat16", size - 1, length, 256, 2048)


@KINDS
@pytest.mark.parametrize("size", [GIB // 3, GIB, 40 * GIB])
def test_pools_fill_their_memory_and_hold_the_longest_context(values, size):
    costs = CacheBytes.of(spec := read_spec(values), "bfloat16")
    (pages, bounded), length = fit_pool(spec, "bfloat16", size, 0, 256, 2048)
    assert 0.98 * size < pages * costs.page + bounded * costs.bounded <= size
    assert pages >= pages_for(length) > 100
    assert bounded >= (min(window_span(costs.window), pages_for(length)) if costs.window else 4)


def test_a_pool_of_about_one_window_holds_the_context_that_it_allows():
    values = GPT_OSS_20B | {"sliding_window": 1024, "layer_types": ["sliding_attention"] * 23 + ["full_attention"]}
    costs = CacheBytes.of(spec := read_spec(values), "bfloat16")
    for size in range(costs.least(900), costs.least(9000), costs.bounded // 2):
        (_, bounded), length = fit_pool(spec, "bfloat16", size, 0, 256, 2048)
        assert bounded >= min(window_span(1024), pages_for(length))


def test_a_context_below_the_window_is_not_counted_as_a_whole_window():
    values = GPT_OSS_20B | {"sliding_window": 32768}
    costs = CacheBytes.of(spec := read_spec(values), "bfloat16")
    pools, _ = fit_pool(spec, "bfloat16", 40 * GIB, 1024, 256, 2048)
    assert pools.bounded == 256 * 64 + 2 * 128
    assert costs.needed(256, 2048, 256) < costs.needed(256, 2048, 1024) / 3


@KINDS
@pytest.mark.parametrize(("sequences", "context"), [(1, 64), (64, 1024), (8, 32768), (300, 4096)])
def test_the_pool_that_a_plan_counts_on_holds_its_sequences(values, sequences, context):
    costs = CacheBytes.of(spec := read_spec(values), "bfloat16")
    (pages, bounded), _ = fit_pool(spec, "bfloat16", costs.needed(sequences, 2048, context), 0, sequences, 2048)
    assert pages * PAGE >= sequences * context
    each = min(window_span(costs.window), pages_for(context))
    assert (bounded // each if costs.window else seats_for(bounded)) >= sequences
