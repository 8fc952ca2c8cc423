"""What each number format does to a real model's log-probabilities, against the same mesh without it.

make benchmark ARGS="precision [MODEL]"
"""

import sys
from pathlib import Path

import torch

from benchmarks.cpu import GRANITE
from benchmarks.load import row
from support.mesh import serve

TEXT = Path(torch.__file__).with_name("serialization.py")  # prose and code, on every machine that can run this
FP8 = [f"{option} fp8" for option in ("--quantization", "--kv-cache-dtype", "--frame-dtype")]
OPTIONS = [*FP8, " ".join(FP8), "--quantization mxfp4", "--quantization int4"]
PROMPTS, LENGTH = 4, 512


def scores(model, options):
    """Each token's log-probability, and the likeliest token in its place."""
    with serve(model, *options.split(), device="auto") as client:
        tokens = client.http.post("/tokenize", json={"prompt": TEXT.read_text()}).json()["tokens"]
        stride = len(tokens) // PROMPTS
        prompts = [tokens[index * stride :][:LENGTH] for index in range(PROMPTS)]
        found = [client.complete(prompt, 0, echo=True, logprobs=1)["choices"][0]["logprobs"] for prompt in prompts]
    best = [max(top, key=top.get) for one in found for top in one["top_logprobs"][1:]]
    return torch.tensor([value for one in found for value in one["token_logprobs"][1:]]), best


def main():
    model = sys.argv[1] if len(sys.argv) > 1 else GRANITE
    exact, exact_best = scores(model, "")
    print("| Flags | Mean change of a log-probability | Same likeliest token | Perplexity |\n|---|---|---|---|")
    row("nothing", "", "", f"{exact.mean().neg().exp():.3f}")
    for options in OPTIONS:
        values, best = scores(model, options)
        same = sum(a == b for a, b in zip(best, exact_best, strict=True)) / len(best)
        row(options, f"{(values - exact).abs().mean():.3f}", f"{same:.1%}", f"{values.mean().neg().exp():.3f}")


if __name__ == "__main__":
    main()
