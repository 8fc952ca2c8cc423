"""The one layer between the public APIs and the mesh: nothing gets past it unchecked."""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from afmesh.membership.client import Membership
from afmesh.models.source import ModelSource
from afmesh.router.generation import Generation, Job, supervise
from afmesh.router.params import SamplingParams, naming_the_parameter
from afmesh.router.text import Tokenizer
from afmesh.router.workers import Workers
from afmesh.runtime.config import FrontConfig
from afmesh.runtime.errors import InvalidRequest, Overloaded, StartupError, Unavailable, UnknownModel
from afmesh.v1.attention_pb2 import Sampler

log = logging.getLogger(__name__)

MAX_JOBS = 1024  # prompts times n, in one request
_GREEDY_BELOW = 1e-5  # for temperature and top_p
_INLINE_CHARACTERS = 2000  # shorter texts are tokenized faster than a thread starts
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]


Prompt = str | list[int] | Chat


class Frontend:
    def __init__(self, mesh: Membership, config: FrontConfig) -> None:
        self.mesh = mesh
        self.model_name = mesh.config.served_model_name
        other = mesh.config.tokenizer
        self.tokenizer = Tokenizer(ModelSource.pin(other, "tokenizer_config.json") if other else mesh.source)
        self.workers = Workers(mesh)
        self.generations: set[Generation] = set()
        self.draining = False
        self._config = config
        self._vocab_size = mesh.spec.vocab_size
        self._held_choices = 0
        self._eos, self._defaults = self._read_generation_config(mesh.source)

    def _read_generation_config(self, source: ModelSource) -> tuple[list[int], SamplingParams]:
        given = source.read_json("generation_config.json")
        listed = [given.get("eos_token_id"), source.read_json("config.json").get("eos_token_id")]
        named = [token for item in listed for token in (item if isinstance(item, list) else [item])]
        eos = {token for token in (*named, self.tokenizer.eos_token_id) if type(token) is int and token >= 0}
        defaults = {name: given[name] for name in _MODEL_DEFAULTS if given.get(name) is not None}
        if defaults:
            log.info("sampling defaults from generation_config.json: %s", defaults)
        try:
            with naming_the_parameter():
                return sorted(eos), SamplingParams(**defaults)
        except InvalidRequest as error:
            raise StartupError(f"generation_config.json: {error}") from None

    async def run(self) -> None:
        await asyncio.gather(self.workers.run(), supervise(self.generations, self.workers))

    def problem(self) -> str:
        """Why a request would not succeed now; empty if it would."""
        if self.draining:
            return "this router is shutting down"
        return f"waiting for {missing}" if (missing := self.workers.missing()) else ""

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"the model {name[:200]!r} is not served here; this mesh serves {self.model_name!r}"
            raise UnknownModel(message, param="model", code="model_not_found")

    async def prepare(
        self, prompts: Sequence[Prompt], params: SamplingParams, default_max_tokens: int | None
    ) -> list[Job]:
        """Validates a request. `default_max_tokens` of None means until the context is full."""
        n = params.n or 1
        # Once the mesh has served, a gap is a worker being replaced, and requests wait it out.
        if self.draining or not self.workers.max_model_len:
            raise Unavailable(self.problem())
        if len(prompts) * n > MAX_JOBS:
            raise InvalidRequest(f"prompts times n is {len(prompts) * n}, and the limit is {MAX_JOBS}", param="n")
        self._check_room(len(prompts) * n)
        self._check_ids(params.stop_token_ids or [], "stop_token_ids")
        stop_ids = [*(params.stop_token_ids or []), *([] if params.ignore_eos else self._eos)]
        stops = [stop for stop in params.stop or [] if stop]
        seed = secrets.randbits(63) if params.seed is None else params.seed
        jobs = []
        for prompt in prompts:
            param = "messages" if isinstance(prompt, Chat) else "prompt"
            tokens = await self._tokenize(prompt, param)
            max_tokens = self._fit(len(tokens), params.max_tokens, default_max_tokens, param)
            jobs += [Job(tokens, max_tokens, self._sampler(params, seed, i), stop_ids, stops) for i in range(n)]
        return jobs

    @contextmanager
    def generate(self, jobs: Sequence[Job], n: int | None) -> Iterator[Generation]:
        """Runs the jobs for as long as the block lasts."""
        self._check_room(len(jobs))
        generation = Generation(jobs, n or 1, self.tokenizer, self.workers, self._config.recovery_timeout)
        self.generations.add(generation)
        self._held_choices += len(jobs)
        try:
            yield generation
        finally:
            generation.close()
            self.generations.remove(generation)
            self._held_choices -= len(jobs)

    def _check_room(self, choices: int) -> None:
        limit = self._config.max_concurrent_requests
        if choices > limit:
            raise InvalidRequest(f"prompts times n is {choices}, and this router holds at most {limit}", param="n")
        if self._held_choices + choices > limit:
            raise Overloaded(f"the router is holding its limit of {limit} requests; try again", code="queue_full")

    async def _tokenize(self, prompt: Prompt, param: str) -> list[int]:
        if isinstance(prompt, list):
            tokens = prompt
        else:
            is_chat = isinstance(prompt, Chat)
            text = (
                await asyncio.to_thread(self.tokenizer.render, prompt.messages) if isinstance(prompt, Chat) else prompt
            )
            if not text:
                raise InvalidRequest(f"{param} is empty", param=param)
            if len(text) > self.workers.max_model_len * self.tokenizer.longest_token:
                raise self._too_long(f"{param} has {len(text)} characters", param)
            if len(text) < _INLINE_CHARACTERS:
                tokens = self.tokenizer.encode(text, not is_chat)
            else:
                tokens = await asyncio.to_thread(self.tokenizer.encode, text, not is_chat)
        if not tokens:
            raise InvalidRequest(f"{param} is empty", param=param)
        self._check_ids(tokens, param)
        return tokens

    def _check_ids(self, tokens: Sequence[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                message = f"{param} has the token id {token}, and the model's ids are 0 to {self._vocab_size - 1}"
                raise InvalidRequest(message, param=param)

    def _fit(self, prompt: int, asked: int | None, default: int | None, param: str) -> int:
        room = self.workers.max_model_len - prompt
        if room < 1:
            raise self._too_long(f"{param} has {prompt} tokens, which leaves no room for a reply", param)
        if asked is not None and asked > room:
            raise self._too_long(f"{prompt} in {param} and {asked} in max_tokens make {prompt + asked}", "max_tokens")
        return asked or min(default or room, room)

    def _too_long(self, detail: str, param: str) -> InvalidRequest:
        message = f"the maximum context length is {self.workers.max_model_len} tokens, but {detail}"
        return InvalidRequest(message, param=param, code="context_length_exceeded")

    def _sampler(self, params: SamplingParams, seed: int, choice: int) -> Sampler:
        def value(name: str, fallback: float) -> Any:
            return next(x for x in (getattr(params, name), getattr(self._defaults, name), fallback) if x is not None)

        temperature, top_p = value("temperature", 1.0), value("top_p", 1.0)
        if min(temperature, top_p) < _GREEDY_BELOW:
            return Sampler(temperature=0, top_p=1)
        return Sampler(
            temperature=temperature,
            top_p=top_p,
            top_k=min(max(value("top_k", 0), 0), self._vocab_size),
            min_p=value("min_p", 0.0),
            seed=int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=4).digest()),
        )
