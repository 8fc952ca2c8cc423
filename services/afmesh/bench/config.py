"""What `afmesh bench` is asked to do."""

from dataclasses import dataclass

from afmesh.runtime.config import flag


@dataclass(frozen=True)
class BenchConfig:
    """The load."""

    base_url: str = flag("http://127.0.0.1:8000", "The server, with or without /v1.")
    model: str | None = flag(None, "Default: the first that the server lists.")
    api_key: str | None = flag(None, "Bearer token.", secret=True)
    max_concurrency: int = flag(16, "Streams at once.", min=1, max=65536)
    num_prompts: int | None = flag(None, "Requests in all. Default: one for each stream.", min=1)
    request_rate: float | None = flag(None, "Start this many requests a second. Default: as streams free up.", min=1e-3)
    input_len: int = flag(128, "Tokens in each prompt: random ids, so no two share a prefix.", min=1)
    vocab_size: int = flag(30_000, "Those ids are below this, which any real vocabulary exceeds.", min=1)
    output_len: int = flag(128, "Tokens to generate for each.", min=1)
    chat: bool = flag(False, "Send short chat messages instead, for servers that take no token ids.")
    seed: int | None = flag(None, "Seed of the prompts. Default: a new one, so that no run meets a warm cache.")
    timeout: float = flag(600.0, "Seconds that a stream may stay silent.", min=0.001)
