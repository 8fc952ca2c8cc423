"""The compiled loop under the sanitizers, over real UCX. The scenarios are in tests/loop; LOOP_SEED varies them."""

import os
import subprocess

import pytest

from support import programs

SANITIZERS = {
    "address,undefined,float-cast-overflow": {"ASAN_OPTIONS": "detect_stack_use_after_return=1"},
    "thread": {
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",  # it cannot see UCX's own ordering
        "UCX_MEM_MMAP_HOOK_MODE": "reloc",  # or UCX patches the code of calls that it intercepts
        # The sanitizers do not see into UCX. This makes a use of what it has freed go wrong.
        "MALLOC_PERTURB_": "165",
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    },
}
SCENARIOS = """
    experts          cpu/shm cpu/tcp gpu/shm shortcut/shm
    tensors          cpu/shm gpu/tcp
    stages           cpu/tcp gpu/shm
    opposite_order   gpu/shm shortcut/shm
    chaos            cpu/shm cpu/tcp gpu/shm shortcut/shm
    abandoned_links  cpu/shm cpu/tcp
    frozen_peer      cpu/shm cpu/tcp
    late_rows        cpu/tcp
    fuzz_ffn         cpu/shm cpu/tcp gpu/shm shortcut/shm
    fuzz_attention   cpu/shm cpu/tcp gpu/shm shortcut/shm
    graphs           gpu/shm shortcut/shm
    another_shard    cpu/shm gpu/shm
    cuda_errors      gpu/shm
"""
CASES = [(name, *way.split("/")) for name, *ways in map(str.split, SCENARIOS.strip().splitlines()) for way in ways]


@pytest.fixture(scope="module", params=SANITIZERS, ids=["address", "thread"])
def sanitized(request, tmp_path_factory):
    flags = ["-O1", "-g", "-Wall", "-Werror", f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
    path = tmp_path_factory.mktemp("loop") / "main"
    flags += [f"-Wl,--wrap={name}" for name in ("clock_gettime", "ucp_mem_map", "ucp_am_send_nbx")]
    return programs.build(path, programs.RIG.glob("*.c"), *flags), SANITIZERS[request.param]


@pytest.mark.parametrize(("scenario", "kind", "transport"), CASES)
def test_scenario(sanitized, scenario, kind, transport):
    program, settings = sanitized
    command = [program, scenario, kind, os.environ.get("LOOP_SEED", "1")]
    assert subprocess.run(command, env=programs.environment(transport) | settings, timeout=240).returncode == 0
