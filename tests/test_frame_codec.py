"""What is written into a frame's header is read back, and no bytes at all get past the checks unnoticed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afmesh.models.spec import DTYPE_BYTES
from afmesh.transport import frames
from afmesh.transport.frames import FrameError, Header, RowFormat

seeded = settings(max_examples=200, deadline=None, derandomize=True)

steps, layers = st.integers(0, frames.STEP_MODULUS - 1), st.integers(0, 1000)
rows = st.integers(0, frames.AUTOMATIC - 1)


@seeded
@given(steps, layers, rows, st.booleans(), st.integers(0, 7), st.integers(0, 2**64 - 1), st.floats(0, 1e6))
def test_a_header_comes_back_whole(step, layer, count, automatic, microbatch, sender, turnaround):
    bell = frames.doorbell(step, layer, count, automatic)
    header, buffer = Header(microbatch, sender, bell, turnaround), bytearray(frames.HEADER_BYTES)
    header.pack_into(buffer)
    assert Header.unpack(buffer) == header
    assert (bell >> frames.STEP_SHIFT, frames.layer_of(bell), frames.rows_of(bell)) == (step, layer, count)
    assert bell < frames.doorbell(step, layer + 1, 0) < 2**63  # streams wait by comparing signed words


@seeded
@given(st.integers(0, 2**64 - 1) | st.builds(frames.doorbell, steps, st.integers(0, 9), st.integers(0, 70)))
def test_a_doorbell_passes_only_within_the_shard_and_the_mailbox(bell):
    if frames.layer_of(bell) in range(2, 6) and 1 <= frames.rows_of(bell) <= 64:
        frames.check_doorbell(bell, range(2, 6), 64)
    else:
        with pytest.raises(FrameError):
            frames.check_doorbell(bell, range(2, 6), 64)


@seeded
@given(st.binary(min_size=frames.HEADER_BYTES, max_size=frames.HEADER_BYTES).filter(lambda raw: raw[:3] != b"AFM"))
def test_other_bytes_are_no_header(raw):
    with pytest.raises(FrameError):
        Header.unpack(raw)


@seeded
@given(st.integers(1, 9000), st.integers(1, 16), st.sampled_from(list(DTYPE_BYTES)))
def test_a_rows_parts_are_aligned_and_apart(width, top_k, dtype):
    row = RowFormat(width, top_k, dtype)
    assert width * DTYPE_BYTES[dtype] <= row.experts_at <= row.bytes - 8 * top_k
    assert row.experts_at % 16 == row.bytes % 64 == 0
