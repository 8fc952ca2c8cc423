"""Compares what a mesh generates with the reference's view of the same tokens."""

from concurrent.futures import ThreadPoolExecutor

import torch

from support.checkpoints import load, random_prompts, reference

PROMPTS = random_prompts(1, 5, 16, 17, 40, 150, 33)
COUNT = 24
SMALL = ("--dtype", "float32", "--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", 32 << 20)


def _expected(folder, prompt, output):
    return reference(folder).logits(prompt + output[:-1]).log_softmax(-1)


def logprob_errors(client, folder):
    """For every token of the prompts and of their greedy continuations, all in one batch."""

    def scored(prompt):
        return client.complete(prompt, COUNT, echo=True, logprobs=0)["choices"][0]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        choices = list(pool.map(scored, PROMPTS))
    errors = []
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        targets = torch.tensor((prompt + choice["token_ids"])[1:])
        expected = _expected(folder, prompt, choice["token_ids"]).gather(1, targets[:, None])[:, 0]
        errors.append(torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected)
    return torch.cat(errors).abs()


@torch.no_grad()
def error_of_transformers_in_bfloat16(folder):
    """The median, on the same prompts. It shows how much a model makes of rounding."""
    narrow, errors = load(folder, dtype=torch.bfloat16), []
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt + reference(folder).greedy(prompt, COUNT)])
        logprobs = (model(tokens).logits[0, :-1].float().log_softmax(-1) for model in (narrow, reference(folder).model))
        errors.append(torch.sub(*logprobs).gather(1, tokens[0, 1:, None]))
    return torch.cat(errors).abs().median()


def assert_greedy(folder, prompt, output):
    assert output == _expected(folder, prompt, output)[len(prompt) - 1 :].argmax(-1).tolist()


def assert_equals_reference(client, folder):
    outputs = client.tokens_at_once(PROMPTS, COUNT)
    assert len({token for tokens in outputs for token in tokens}) > 30, "this model would hide mistakes"
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert len(output) == COUNT
        assert_greedy(folder, prompt, output)
    assert client.tokens(PROMPTS[4], COUNT) == outputs[4]
    assert logprob_errors(client, folder).max() < 2e-3
    assert client.metrics()["attention_retried_steps_total"] == 0
