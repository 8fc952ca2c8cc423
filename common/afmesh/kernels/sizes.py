"""Sizes that the kernels fix, for processes that must not import torch."""

PAGE = 16  # tokens in a page of the KV cache
TOP_LOGPROBS = 20  # the most alternatives that are reported with a token
