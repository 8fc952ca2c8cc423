"""What Python reads in the loop's headers, and its own copies of their constants, are what a C compiler finds there."""

import subprocess

from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.runtime.telemetry import CONTEXT_BYTES
from afmesh.spec import rows, sizes
from afmesh.transport.native import ffi
from support import programs


def complaints(claims):
    source = '#include "loop.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [*programs.COMPILER, "-fsyntax-only", "-xc", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_structures():
    """Python reads them without their qualifiers, and without UCX's headers."""
    kinds = {name: ffi.typeof(name) for name in ffi.list_types()[0]}
    structures = {name: kind.fields for name, kind in kinds.items() if kind.kind == "struct" and kind.fields}
    assert {"Setup", "LinkSetup", "Batch", "Sender", "Decision"} <= set(structures)
    claims = [f"sizeof({name}) == {ffi.sizeof(name)}" for name in structures]
    claims += [f"offsetof({name}, {key}) == {own.offset}" for name in structures for key, own in structures[name]]
    assert not complaints(claims)


def test_constants():
    values = {"MAX_LANES": MAX_MICROBATCHES, "CONTEXT_BYTES": CONTEXT_BYTES}
    values |= {name: getattr(rows, name) for name in ("ANSWERED", "BELLS", "STEP_SHIFT", "LAYER_SHIFT")}
    values |= {name: getattr(sizes, name) for name in ("MAX_FRAMES", "MAX_ROWS")}
    assert not complaints(f"{name} == {value}" for name, value in values.items())


def test_a_bell_has_room_for_its_parts():
    assert not complaints(
        [
            f"{sizes.MAX_CAPACITY} < 1 << LAYER_SHIFT",
            "MAX_LAYERS <= 1 << (STEP_SHIFT - LAYER_SHIFT)",
            f"{rows.STEP_MODULUS} <= 1ULL << (63 - STEP_SHIFT)",
            f"{rows.STEP_MODULUS} % STEPS_IN_FLIGHT == 0",
        ]
    )


def test_a_false_claim_is_noticed():
    assert "sizeof(Bell) == 1" in complaints(["sizeof(Bell) == 1"])
