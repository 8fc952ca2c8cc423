"""Compiles each new grammar before a worker sees it.

Compiling can take exponential time or memory, or overflow the stack, and a thread cannot be stopped. So it is done in
processes of their own, which start with the first grammar and end with the router.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import astuple

from afmesh.router.text import grammar_compiler
from afmesh.router.text.grammars.reply import Constraint
from afmesh.runtime.errors import InvalidRequest, Overloaded, Unavailable
from afmesh.spec.source import ModelSource

MAX_WAITING = 256  # different grammars
_PROCESSES = 2
_CACHED_RESULTS = 4096
_WAIT_SECONDS = 30


class GrammarChecks:
    def __init__(self, model: ModelSource, tokenizer: str, vocab_size: int) -> None:
        self._setup = json.dumps([astuple(model), tokenizer, vocab_size]).encode()
        self._idle: list[asyncio.subprocess.Process] = []
        self._free_processes = asyncio.Semaphore(_PROCESSES)
        self._compiling: dict[bytes, asyncio.Task[str]] = {}
        self._errors: dict[bytes, str] = {}  # by grammar, empty if it compiled. The least recently used first

    async def check(self, grammar: Constraint) -> None:
        key = hashlib.blake2b(grammar.expression.encode()).digest()
        if (error := self._errors.pop(key, None)) is None:
            if key not in self._compiling:
                if len(self._compiling) >= MAX_WAITING:
                    raise Overloaded(f"{MAX_WAITING} grammars are waiting to be compiled; try again", code="queue_full")
                self._compiling[key] = asyncio.create_task(self._compile(grammar.expression))
                self._compiling[key].add_done_callback(lambda _: self._compiling.pop(key))
            error = await asyncio.shield(self._compiling[key])
        self._errors[key] = error
        if len(self._errors) > _CACHED_RESULTS:
            del self._errors[next(iter(self._errors))]
        if error:
            raise InvalidRequest(f"{grammar.param} cannot be enforced: {error}", param=grammar.param)

    async def _compile(self, grammar: str) -> str:
        try:
            async with asyncio.timeout(_WAIT_SECONDS), self._free_processes:
                self._idle = [process for process in self._idle if process.returncode is None]
                return await self._ask(self._idle.pop() if self._idle else await self._start(), grammar)
        except TimeoutError:
            raise Overloaded(f"waited {_WAIT_SECONDS} s to compile a grammar; try again", code="queue_full") from None
        except OSError as error:
            raise Unavailable(f"cannot run the process that compiles grammars: {error}") from None

    async def _start(self) -> asyncio.subprocess.Process:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", grammar_compiler.__name__,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # its threads' buffers would count against the memory
        )  # fmt: skip
        _write_line(process, self._setup)
        return process

    async def _ask(self, process: asyncio.subprocess.Process, grammar: str) -> str:
        assert process.stdout is not None
        try:
            _write_line(process, json.dumps(grammar).encode())
            if line := await process.stdout.readline():
                self._idle.append(process)
                return str(json.loads(line))
            code = await process.wait()
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            raise
        if code == -signal.SIGPROF:
            return f"it did not compile within {grammar_compiler.COMPILE_SECONDS} s"
        if code in (-signal.SIGABRT, -signal.SIGSEGV):
            return "it is nested too deeply, or takes too much memory to compile"
        raise Unavailable(f"the process that compiles grammars ended with status {code}")


def _write_line(process: asyncio.subprocess.Process, line: bytes) -> None:
    """Skips a process that has ended: its exit status will say why."""
    assert process.stdin is not None
    if not process.stdin.is_closing():
        process.stdin.write(line + b"\n")
