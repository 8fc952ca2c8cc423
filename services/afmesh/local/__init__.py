"""A whole mesh on this host: `afmesh serve`, and the Python API."""

from typing import TYPE_CHECKING, Any

from afmesh.local.values import CompletionOutput, RequestOutput, SamplingParams

if TYPE_CHECKING:
    from afmesh.local.llm import LLM

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams"]


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from afmesh.local.llm import LLM  # late, so that the launcher does not load a gRPC client

    return LLM
