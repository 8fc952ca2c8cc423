"""Between the dialects and the mesh: checks a request against the model, tokenizes it, and dispatches it."""

import asyncio
import math
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from pydantic_core import to_json

from afmesh.membership.client import Membership
from afmesh.router.dispatch.generation import Generation, Job, supervise
from afmesh.router.dispatch.sampling import Sampling, salt_digest
from afmesh.router.dispatch.workers import Workers
from afmesh.router.internal.chat import CallableTools, Chat
from afmesh.router.internal.events import Reply
from afmesh.router.internal.offload import offload
from afmesh.router.internal.request import MAX_TOKENIZED, MAX_TOTAL_CHOICES, Request
from afmesh.router.observe.observation import Observation, Observer
from afmesh.router.observe.status import Status
from afmesh.router.text.grammar_checks import GrammarChecks
from afmesh.router.text.grammars.reply import answer_constraint, build_grammar
from afmesh.router.text.markup import Markup
from afmesh.router.text.pictures import PictureReader
from afmesh.router.text.tokenizer import Tokenizer
from afmesh.runtime.config import FrontConfig, PictureConfig
from afmesh.runtime.errors import InvalidRequest, Overloaded, Unavailable, UnknownModel
from afmesh.spec.vocabulary import tokenizer_source
from afmesh.v1.attention_pb2 import LogitsProcessors, Pictures

MAX_PROMPT_LOGPROBS = 1 << 21  # numbers, in one request
MAX_PICTURE_BYTES = 128 << 20  # times n, as each choice has its own copy
_INLINE_CHARACTERS = 2000  # shorter texts are tokenized faster than a thread starts


class Frontend:
    def __init__(self, mesh: Membership, workers: Workers, config: FrontConfig, pictures: PictureConfig) -> None:
        self.mesh = mesh
        self.model_name = mesh.config.served_model_name
        self.model_names = [self.model_name, *mesh.config.model_aliases]
        self.model_root = mesh.config.model
        source = tokenizer_source(mesh.source, mesh.config.tokenizer)
        self.tokenizer = Tokenizer(source, config.chat_template, mesh.spec.picture_token is not None)
        self._pictures = PictureReader(pictures)
        self._workers = workers
        self.changes = workers.changes  # notified when `unavailable_reason` may have changed
        self.generations: set[Generation] = set()
        self.draining = False
        self._config = config
        self._vocab_size = mesh.spec.vocab_size
        self._held_choices = 0
        self._seeds = random.SystemRandom() if config.seed is None else random.Random(config.seed)
        self.observer = Observer(self.model_name)
        self.observer.metrics.choices.set_function(lambda: self._held_choices)
        self.status = Status(mesh, self.unavailable_reason)
        self._sampling = Sampling(mesh.source, config.generation_config, self.tokenizer, self._vocab_size)
        self._grammars = GrammarChecks(mesh.source, mesh.config.tokenizer, self._vocab_size)
        self._markers = {text: token for text, token in self.tokenizer.markers.items() if token < self._vocab_size}
        turn_ends = (self._markers[end] for end in self.tokenizer.template.turn_ends if end in self._markers)
        self._chat_ends = sorted({*self._sampling.end_tokens, *turn_ends})

    async def run(self) -> None:
        workers = self._workers
        await asyncio.gather(workers.run(), supervise(self.generations, workers), self.status.follow(self.changes))

    @property
    def max_model_len(self) -> int:
        """Zero until a worker has been ready."""
        return self._workers.max_model_len

    def unavailable_reason(self) -> str:
        """Why a request would not succeed now; empty if it would."""
        if self.draining:
            return "this router is shutting down"
        return f"waiting for {missing}" if (missing := self._workers.missing()) else ""

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            served = ", ".join(map(repr, self.model_names))
            message = f"the model {name[:200]!r} is not served here; this mesh serves {served}"
            raise UnknownModel(message, param="model", code="model_not_found")

    @asynccontextmanager
    async def generate(self, request: Request, observation: Observation) -> AsyncIterator[Reply]:
        """Validates the request, and runs it for as long as the block lasts."""
        observation.describe(request.params)
        self.check_model(request.model)
        try:
            jobs = await self._make_jobs(request)
        except InvalidRequest as error:
            if error.param and (name := request.name(error.param)) != error.param:
                message = str(error).replace(f"{error.param}: ", f"{name}: ", 1)
                raise InvalidRequest(message, param=name, code=error.code) from None
            raise
        self._check_capacity(len(jobs))
        timeout = self._config.recovery_timeout
        generation = Generation(jobs, request.n, self.tokenizer, self._workers, timeout, observation)
        self.generations.add(generation)
        self._held_choices += len(jobs)
        try:
            yield generation
        finally:
            generation.close()
            self.generations.remove(generation)
            self._held_choices -= len(jobs)
            generation.report()

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None) -> Sequence[int]:
        """For counting, so the text need not fit the context."""
        param, text = ("messages", await self._render(prompt)) if isinstance(prompt, Chat) else ("prompt", prompt)
        special = param == "prompt" if add_special_tokens is None else add_special_tokens
        tokens = await offload(len(text), lambda: self._encode(text, special, param, False), _INLINE_CHARACTERS)
        if isinstance(prompt, Chat) and prompt.pictures:
            self._check_ids(tokens, param)
            return (await self._expand_pictures(prompt, list(tokens), 1))[0]
        return tokens

    async def detokenize(self, tokens: list[int]) -> str:
        self._check_ids(tokens, "tokens", max(self._vocab_size, self.tokenizer.size))
        return await self._decode(tokens)

    async def _make_jobs(self, request: Request) -> list[Job]:
        prompts, params, n = request.prompts, request.params, request.n
        tools = prompts[0].callable_tools() if isinstance(prompts[0], Chat) else CallableTools()
        # Once the mesh has served, a missing worker is taken to be on its way back, and requests wait for it.
        if self.draining or not self.max_model_len:
            raise Unavailable(self.unavailable_reason())
        if len(prompts) * n > MAX_TOTAL_CHOICES:
            raise InvalidRequest(
                f"prompts times n is {len(prompts) * n}, and the limit is {MAX_TOTAL_CHOICES}", param="n"
            )
        self._check_capacity(len(prompts) * n)
        self._check_ids(params.stop_token_ids or [], "stop_token_ids")
        ends = self._chat_ends if isinstance(prompts[0], Chat) else self._sampling.end_tokens
        stop_ids = [*(params.stop_token_ids or []), *([] if params.ignore_eos else ends)]
        stops = [stop for stop in params.stop or [] if stop]
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        jobs: list[Job] = []
        processors, markup, scores = None, Markup(), 0
        prompt_top = request.logprobs if params.echo and params.prompt_logprobs is None else params.prompt_logprobs
        param = request.name("messages") if isinstance(prompts[0], Chat) else "prompt"
        plain = [await self._render(prompt) if isinstance(prompt, Chat) else prompt for prompt in prompts]
        tokenized = await offload(
            sum(map(len, plain)), lambda: [self._tokenize(given, param, request) for given in plain], _INLINE_CHARACTERS
        )
        for prompt, given, (tokens, truncated) in zip(prompts, plain, tokenized, strict=True):
            if params.truncate_prompt_tokens and isinstance(prompt, Chat) and prompt.pictures:
                message = "truncate_prompt_tokens cannot be combined with pictures, which it could cut apart"
                raise InvalidRequest(message, param="truncate_prompt_tokens")
            max_tokens, pictures, engine = self._max_tokens(len(tokens), request, param), None, ""
            if isinstance(prompt, Chat) and prompt.pictures:
                (tokens, pictures), engine = await self._expand_pictures(prompt, tokens, n), "vllm"
                max_tokens = self._max_tokens(len(tokens), request, param)
            elif len(tokens) == self.max_model_len:
                engine = self._require_engine("native", "scoring a prompt that fills the whole context", param)
            if isinstance(prompt, Chat):
                markup = self.tokenizer.template.markup(tools, str(given), prompt.begun)
                markup = replace(markup, formatted=bool(request.structured_outputs))
            if not jobs:  # only plain prompts come several at a time
                processors = await self._processors(request, markup)
            echo = None
            if params.echo:
                whole = isinstance(given, str) and not truncated
                echo = str(given) if whole else await self._decode(tokens)
            scores += 0 if prompt_top is None else n * len(tokens) * (1 + prompt_top)
            if scores > MAX_PROMPT_LOGPROBS:
                blamed = "logprobs" if params.prompt_logprobs is None else "prompt_logprobs"
                message = f"{blamed} asks for over {MAX_PROMPT_LOGPROBS} log-probabilities of prompts"
                raise InvalidRequest(message, param=blamed)
            jobs += [
                Job(
                    tokens, max_tokens, self._sampling.settings(params, seed, choice), stop_ids, stops, processors,
                    markup, echo, pictures, engine, request.logprobs, prompt_top,
                    priority=params.priority or 0, cache_salt=salt_digest(params.cache_salt),
                    stands_alone=isinstance(prompt, Chat) and not prompt.begun and not request.structured_outputs,
                    shows_special_tokens=params.skip_special_tokens is False,
                    shows_stop=bool(params.include_stop_str_in_output),
                    shows_reasoning=params.include_reasoning is not False,
                )
                for choice in range(n)
            ]  # fmt: skip
        return jobs

    def _check_capacity(self, choices: int) -> None:
        limit = self._config.max_concurrent_requests
        if choices > limit:
            raise InvalidRequest(f"prompts times n is {choices}, and this router holds at most {limit}", param="n")
        if self._held_choices + choices > limit:
            raise Overloaded(f"the router is holding its limit of {limit} requests; try again", code="queue_full")

    def _require_engine(self, engine: str, feature: str, param: str) -> str:
        if engine not in self._workers.engines:
            message = f"{feature} needs an attention worker with --engine {engine}, and this mesh has none"
            raise InvalidRequest(message, param=param, code="unsupported_parameter")
        return engine

    async def _expand_pictures(self, chat: Chat, tokens: list[int], n: int) -> tuple[list[int], Pictures]:
        """The prompt with its pictures' tokens, and what a worker needs to make them."""
        if (places := tokens.count(self.mesh.spec.picture_token or -1)) != len(chat.pictures):
            message = f"the prompt has {places} picture tokens for {len(chat.pictures)} pictures: is one in the text?"
            raise InvalidRequest(message, param="messages")
        self._check_capacity(n)
        self._held_choices += n
        try:
            pictures = Pictures(prompt=tokens, files=await self._pictures.read(chat.pictures))
            if (size := n * pictures.ByteSize()) > MAX_PICTURE_BYTES:
                raise InvalidRequest(f"pictures times n are {size} bytes; the limit is {MAX_PICTURE_BYTES}", param="n")
            return await self._workers.expand(pictures, self._config.recovery_timeout), pictures
        finally:
            self._held_choices -= n

    async def _render(self, chat: Chat) -> str:
        for param, _ in chat.pictures[:1]:
            if self.mesh.spec.picture_token is None:
                raise InvalidRequest(f"{param}: this model takes no pictures", param=param)
            self._require_engine("vllm", "a picture", param)
        size = len(to_json(chat, serialize_unknown=True))
        return await offload(size, partial(self.tokenizer.template.render, chat))

    async def _decode(self, tokens: list[int]) -> str:
        return await offload(len(tokens), partial(self.tokenizer.decode, tokens))

    def _encode(self, text: str, special: bool, param: str, must_fit: bool) -> Sequence[int]:
        """Stops soon after the context is full, unless the text need not fit and is not too long for that."""
        most = self.max_model_len if must_fit or len(text) > MAX_TOKENIZED else math.inf
        tokens = self.tokenizer.encode_long(text, special, most)
        if not must_fit and (tokens is None or len(tokens) > most):
            detail = f"{param} has more, in {len(text)} characters; for such a text the limit is {MAX_TOKENIZED}"
            raise self._too_long(detail, param)
        if tokens is None:
            raise self._too_long(f"{param} has more than that, in {len(text)} characters", param)
        return tokens

    def _tokenize(self, prompt: str | Sequence[int], param: str, request: Request) -> tuple[list[int], bool]:
        """The prompt's tokens, and whether it was truncated."""
        params, kept = request.params, request.params.truncate_prompt_tokens
        special = param == "prompt" if params.add_special_tokens is None else params.add_special_tokens
        if kept == -1:
            reply = request.default_max_tokens or 1 if params.max_tokens is None else params.max_tokens
            kept = max(self.max_model_len - reply, 1)
        must_fit = not kept or kept > self.max_model_len
        given = self._encode(prompt, special, param, must_fit) if isinstance(prompt, str) else prompt
        if not prompt or not given:
            raise InvalidRequest(f"{param} is empty", param=param)
        kept = min(kept or len(given), len(given))
        if kept > self.max_model_len:
            self._max_tokens(kept, request, param)  # refuses them before they are copied
        front = min(self.tokenizer.added_in_front, kept - 1) if special and isinstance(prompt, str) else 0
        tokens = [*given[:front], *given[front - kept :]]
        self._check_ids(tokens, param)
        return tokens, kept < len(given)

    def _check_ids(self, tokens: Sequence[int], param: str, size: int = 0) -> None:
        size = size or self._vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                message = f"{param} has the token id {token}, and the model's ids are 0 to {size - 1}"
                raise InvalidRequest(message, param=param)

    def _max_tokens(self, prompt: int, request: Request, param: str) -> int:
        """The most tokens to generate after a prompt of this length."""
        params, default = request.params, request.default_max_tokens
        asked, room = params.max_tokens, self.max_model_len - prompt
        if asked == 0 and not params.echo:
            raise InvalidRequest("max_tokens must be at least 1, except with echo", param="max_tokens")
        if request.stops_at_context:
            asked, default = None, asked
        if asked is not None and asked > room:
            blamed = "max_tokens" if room > 0 else param
            detail = f"{prompt} in {param} and {asked} in {request.name('max_tokens')} make {prompt + asked}"
            raise self._too_long(detail, blamed)
        if asked is None and room < 1:
            raise self._too_long(f"{param} has {prompt} tokens, which leaves no room for a reply", param)
        most = int(min(min(default or room, room) if asked is None else asked, self._sampling.most_tokens))
        if (params.min_tokens or 0) > most:
            raise InvalidRequest(f"min_tokens is {params.min_tokens}, but max_tokens is {most}", param="min_tokens")
        return most

    def _too_long(self, detail: str, param: str) -> InvalidRequest:
        message = f"the maximum context length is {self.max_model_len} tokens, but {detail}"
        return InvalidRequest(message, param=param, code="context_length_exceeded")

    async def _processors(self, request: Request, markup: Markup) -> LogitsProcessors | None:
        params, structured = request.params, request.structured_outputs
        self._check_ids(list(map(int, params.logit_bias or {})), "logit_bias")
        self._check_ids(params.allowed_token_ids or [], "allowed_token_ids")
        answer = answer_constraint(structured, request.structured_outputs_param) if structured else None
        if grammar := build_grammar(answer, markup, self._markers):
            for name in ("min_tokens", "ignore_eos"):
                if getattr(params, name):
                    message = f"{name} cannot be combined with {grammar.param}: only the end can follow a finished text"
                    raise InvalidRequest(message, param=name)
            await self._grammars.check(grammar)
        return await self._sampling.processors(params, grammar.expression if grammar else "", request.logprobs)
