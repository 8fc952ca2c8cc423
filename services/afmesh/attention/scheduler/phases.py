"""A request's time in this worker, as its `queue`, `prefill` and `decode` spans."""

import time

from afmesh.runtime import telemetry


class Phases:
    def __init__(self, parent: telemetry.Context = b"", prompt_tokens: int = 0) -> None:
        """`parent` is the router's span. A request that is continued after a failure counts its output as prompt."""
        self.parent = parent
        self.queued = time.monotonic()
        self.started = 0.0  # when its first step began; set by the engine thread
        self.prefilled = 0.0  # when its first token came
        self.prompt_tokens = prompt_tokens
        self._prefill = parent and telemetry.new_context(parent)
        self._decode = parent and telemetry.new_context(parent)
        self._decoding = False  # whether a step names the decode span as its parent

    def context_at(self, position: int) -> telemetry.Context:
        """The span in which a position is computed."""
        if position < self.prompt_tokens:
            return self._prefill
        self._decoding = True
        return self._decode

    def end_prefill(self, cached_tokens: int, error: str = "") -> None:
        self.prefilled = now = time.monotonic()
        if not (parent := self.parent):
            return
        failure: telemetry.Attributes = {"error.type": error} if error else {}
        queue = telemetry.new_context(parent)
        telemetry.emit("queue", queue, parent, self.queued, self.started or now, {} if self.started else failure)
        if self.started:
            counts = {
                "gen_ai.usage.input_tokens": self.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": cached_tokens,
            }
            telemetry.emit("prefill", self._prefill, parent, self.started, now, {**counts, **failure})

    def end(self, tokens: int, cached_tokens: int, error: str = "") -> None:
        """`tokens` counts the prompt's too."""
        if not self.prefilled:
            self.end_prefill(cached_tokens, error)
        elif self.parent and (self._decoding or tokens > self.prompt_tokens + 1):
            attributes: telemetry.Attributes = {"gen_ai.usage.output_tokens": tokens - self.prompt_tokens}
            attributes |= {"error.type": error} if error else {}
            telemetry.emit("decode", self._decode, self.parent, self.prefilled, time.monotonic(), attributes)
