"""`afmesh chat`: a conversation in the terminal, streamed."""

import asyncio
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import aiohttp

from afmesh.cli.chat_config import ChatConfig

# A model can be led to write escape sequences, which a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)


class ChatError(Exception):
    """The server gave no complete reply."""


def show(text: str, file: TextIO, dim: bool = False) -> None:
    text = _CONTROLS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)
    print(f"\x1b[2m{text}\x1b[0m" if dim and file.isatty() else text, end="", file=file, flush=True)


def _message_of(body: Any) -> str:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(body)["error"]["message"])
    return "no reason was given"


async def _stream(config: ChatConfig, messages: list[dict[str, str]], reply: list[str]) -> None:
    """Prints the answer on standard output, and reasoning on standard error."""
    url = f"{config.url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
    headers = {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    body = {"messages": messages, "stream": True, "max_tokens": config.max_tokens, "temperature": config.temperature}
    reasoning = False
    async with (
        aiohttp.ClientSession(timeout=_TIMEOUT, read_bufsize=1 << 20) as session,
        session.post(url, json=body, headers=headers) as response,
    ):
        if response.status != 200:
            raise ChatError(f"{url} answered {response.status}: {_message_of(await response.read())}")
        async for line in response.content:
            if line.strip() == b"data: [DONE]":
                return
            if not line.startswith(b"data: "):
                continue
            if "error" in (event := json.loads(line[6:])):
                raise ChatError(_message_of(line[6:]))
            for choice in event["choices"]:
                if thought := choice["delta"].get("reasoning"):
                    show(thought, sys.stderr, dim=True)
                    reasoning = True
                if text := choice["delta"].get("content"):
                    show("\n\n" * (reasoning and not reply), sys.stderr)
                    show(text, sys.stdout)
                    reply.append(text)
    raise ChatError("the reply was cut short")


def _questions(config: ChatConfig) -> Iterator[str]:
    if config.quick is not None:
        yield config.quick
        return
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := input("> " if interactive else "").strip():
                yield question


def main(config: ChatConfig) -> int:
    messages = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
    for question in _questions(config):
        asked = [*messages, {"role": "user", "content": question}]
        reply: list[str] = []
        try:
            with contextlib.suppress(KeyboardInterrupt):
                asyncio.run(_stream(config, asked, reply))
        except (ChatError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) if isinstance(error, ChatError) else f"no reply from {config.url}: {error}"
            show("\n" * bool(reply) + f"error: {cause}\n", sys.stderr)
            if config.quick is not None or not sys.stdin.isatty():
                return 1
        else:
            print(flush=True)
            messages = [*asked, {"role": "assistant", "content": "".join(reply)}]
    return 0
