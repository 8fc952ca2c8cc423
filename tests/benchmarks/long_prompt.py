"""An attention worker's memory for a long prompt with logprobs."""

import random
import re
import time
from pathlib import Path

from afmesh.spec.source import ModelSource
from support.mesh import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


def status(pid, name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def main():
    spec = ModelSource.pin(MODEL).spec()
    with serve(MODEL, "--no-enable-prefix-caching") as client:
        client.http.timeout = 1200
        pids = {member["role"]: member["pid"] for member in client.members() if member["role"] != "registry"}
        client.complete([5, 6], 2)  # reads the weights in
        idle = {role: status(pid, "VmRSS") for role, pid in pids.items()}
        for length in (800, 8000):
            for pid in pids.values():
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
            start = time.monotonic()
            answer = client.complete(random.Random(0).choices(range(100, 40000), k=length), 1, echo=True, logprobs=1)
            assert len(answer["choices"][0]["logprobs"]["tokens"]) == length + 1
            peaks = ", ".join(f"{role} +{(status(pid, 'VmHWM') - idle[role]) / MIB:.0f}" for role, pid in pids.items())
            cache, logits = spec.cache_traffic(length, "float32") / MIB, 4 * length * spec.vocab_size / MIB
            print(f"{length} tokens in {time.monotonic() - start:.0f} s; peak MiB over idle: {peaks}")
            print(f"  its KV cache is {cache:.0f} MiB, and all its logits would be {logits:.0f}")


if __name__ == "__main__":
    main()
