"""What Python says of the loop's structures and constants is what a C compiler finds in its headers."""

import ctypes
import subprocess

from afmesh.runtime.config import MAX_MICROBATCHES
from afmesh.runtime.telemetry import CONTEXT_BYTES
from afmesh.spec import rows, sizes
from afmesh.transport import merging, native
from support import programs


def complaints(claims):
    source = '#include "loop.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    command = [*programs.COMPILER, "-fsyntax-only", "-xc", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_structures():
    everything = vars(native) | vars(merging)
    mirrors = {name.lstrip("_"): kind for name, kind in everything.items() if type(kind) is type(ctypes.Structure)}
    assert {"Setup", "LinkSetup", "Batch", "Sender", "Decision"} <= set(mirrors)
    claims = []
    for name, mirror in mirrors.items():
        claims.append(f"sizeof({name}) == {ctypes.sizeof(mirror)}")
        for field, kind in mirror._fields_:
            member = f"(({name} *)0)->{field}"
            claims.append(f"offsetof({name}, {field}) == {getattr(mirror, field).offset}")
            claims.append(f"sizeof({member}) == {ctypes.sizeof(kind)}")
            claims.append(f"_Generic({member}, double: 1, default: 0) == {int(kind is ctypes.c_double)}")
    assert not complaints(claims)


def test_constants():
    values = {"MAX_LANES": MAX_MICROBATCHES, "CONTEXT_BYTES": CONTEXT_BYTES}
    values |= {name: getattr(native, name) for name in ("VISITS_KEPT", "TEXT", "MAX_LAYERS")}
    values |= {name: getattr(rows, name) for name in ("ANSWERED", "BELLS", "STEP_SHIFT", "LAYER_SHIFT")}
    values |= {name: getattr(sizes, name) for name in ("MAX_FRAMES", "MAX_ROWS", "MAX_LINKS", "FRAMES_KEPT")}
    values |= {member.name: member.value for member in (*native.State, *merging.Reason)}
    values["COST_SIZES"] = len(merging.Merger([0], 1)._costs)
    assert not complaints(f"{name} == {value}" for name, value in values.items())
    assert f"#define MAX_HOLD_SECONDS {merging.MAX_HOLD_SECONDS}\n" in (programs.SOURCES / "merging.c").read_text()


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
