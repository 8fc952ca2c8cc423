"""The Python API: a private mesh, and batches of prompts through it."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import grpc
from rich import progress
from rich.console import Console

from afmesh.local.messages import Json, Prompt, chat_request, collect, naming, prompt_request, sampling, shared_by_chats
from afmesh.local.private_mesh import PrivateMesh
from afmesh.local.values import RequestOutput, SamplingParams
from afmesh.runtime.config import variable
from afmesh.runtime.rpc import RETRY_AFTER
from afmesh.spec.source import ModelSource
from afmesh.spec.tokenizer_files import load_tokenizer
from afmesh.spec.vocabulary import pin_tokenizer, read_template, tokenizer_source
from afmesh.v1 import inference_pb2 as pb
from afmesh.v1.inference_pb2_grpc import InferenceStub

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None

_MAX_CHOICES_IN_FLIGHT = 768  # enough to fill a few workers' batches, and well within the router's queue
_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class LLM:
    """Starts a mesh, and returns once it serves. `options` are the flags of `afmesh serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        mesh = PrivateMesh(os.fspath(model), options)
        channel = grpc.insecure_channel(mesh.address, _CHANNEL)
        self._tokenizer: Any = None
        self._model, self._options = os.fspath(model), options
        self._stub = InferenceStub(channel)
        self._metadata = (("authorization", f"Bearer {mesh.api_key}"),)
        self._finalizer = weakref.finalize(self, _shut_down, channel, mesh, os.getpid())  # also runs at exit

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer of the model, with the mesh's chat template. Loading it may import torch."""
        if self._tokenizer is None:
            model = ModelSource.pin(self._model, self._option("revision"), self._option("download_dir"))
            pinned = pin_tokenizer(model, self._option("tokenizer"), self._option("tokenizer_revision"))
            self._tokenizer = load_tokenizer(tokenizer_source(model, pinned))
            if template := self._option("chat_template"):
                self._tokenizer.chat_template = read_template(template)
        return self._tokenizer

    def _option(self, name: str) -> str | None:
        given = self._options.get(name)
        return os.environ.get(variable(name)) or None if given is None else str(given)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues texts, lists of token ids, or vLLM's dictionaries. The outputs are in the order of the prompts."""
        single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], int))
        listed: Any = [prompts] if single else prompts
        requests = _for_each_prompt(prompt_request, listed)
        if priority is not None:
            if len(priority) != len(requests):
                raise ValueError(f"there are {len(requests)} prompts, but {len(priority)} priorities")
            for index, own in enumerate(priority):
                with naming(f"prompt {index}: priority"):
                    requests[index].sampling.priority = own
        return self._run(requests, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Json] | Sequence[Sequence[Json]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Json] = (),
        tool_choice: str | Json | None = None,
        chat_template_kwargs: Json | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or several. Messages and tools have OpenAI's shapes."""
        listed: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        with naming("the tools or the template's options"):
            shared = shared_by_chats(
                tools, tool_choice, chat_template_kwargs, reasoning_effort=reasoning_effort,
                continue_final_message=continue_final_message, add_generation_prompt=add_generation_prompt,
            )  # fmt: skip
        return self._run(_for_each_prompt(partial(chat_request, shared), listed), sampling_params, use_tqdm)

    def _run(self, requests: list[pb.GenerateRequest], params: Params, show: bool) -> list[RequestOutput]:
        if not self._finalizer.alive:
            raise RuntimeError("this LLM is closed")
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(requests)
        if len(each) != len(requests):
            raise ValueError(f"there are {len(requests)} prompts, but {len(each)} sampling parameters")
        for request, merged in zip(requests, _for_each_prompt(sampling, each), strict=True):
            merged.MergeFrom(request.sampling)  # a prompt's own salt and priority win
            request.sampling.CopyFrom(merged)
        window = max(_MAX_CHOICES_IN_FLIGHT // max([1, *(own.n for own in each)]), 1)
        order = sorted(range(len(requests)), key=lambda index: requests[index].sampling.priority)
        metadata = (*self._metadata, *_trace_headers().items())
        calls: dict[int, Any] = {}
        outputs: dict[int, RequestOutput] = {}
        columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())

        def send(indices: list[int]) -> None:
            calls.update({index: self._stub.Generate(requests[index], metadata=metadata) for index in indices})

        try:
            with progress.Progress("Generating", *columns, console=Console(stderr=True), disable=not show) as bar:
                for index in bar.track(order):
                    send(order[len(outputs) + len(calls) : len(outputs) + window])
                    while index not in outputs:
                        try:
                            outputs[index] = collect(requests[index], calls[index])
                        except grpc.RpcError as error:
                            if not (pause := _retry_after(error)):
                                raise
                            time.sleep(pause)
                            send([refused for refused, call in calls.items() if call.done() and _retry_after(call)])
                    del calls[index]
        except grpc.RpcError as error:
            kind = ValueError if error.code() == grpc.StatusCode.INVALID_ARGUMENT else RuntimeError
            raise kind(f"prompt {order[len(outputs)]}: {error.details()}") from None
        finally:
            for call in calls.values():
                call.cancel()
        return [outputs[index] for index in range(len(requests))]


def _for_each_prompt(convert: Callable[[Any], T], values: Iterable[Any]) -> list[T]:
    converted = []
    for index, value in enumerate(values):
        with naming(f"prompt {index}"):
            converted.append(convert(value))
    return converted


def _retry_after(ended: Any) -> float:
    """The seconds to wait, if the call found a queue full; else zero."""
    return int(dict(ended.trailing_metadata() or ()).get(RETRY_AFTER, 0)) / 1000


def _shut_down(channel: grpc.Channel, mesh: PrivateMesh, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy owns nothing
        channel.close()
        mesh.stop()


def _trace_headers() -> dict[str, str]:
    """Lets requests continue the caller's trace, if the caller uses OpenTelemetry."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers
