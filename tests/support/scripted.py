"""A model that says what a test tells it to: a stand-in attention worker, behind a real registry and router.

Run as a program, this is the worker. It answers by the prompt alone, so another can take a request over.
"""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from tokenizers import Tokenizer

from afmesh.membership.client import Membership
from afmesh.runtime import rpc
from afmesh.runtime.config import AccessConfig
from afmesh.v1 import attention_pb2 as pb
from afmesh.v1.attention_pb2_grpc import AttentionServicer, add_AttentionServicer_to_server

FAIL, DIE = "<spare540>", "<spare541>"  # in a reply: the request fails here; the first worker to get here exits
# Shows all that a dialect can put in a chat. It has Qwen's markup.
TEMPLATE = (
    "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}[{{ message.role }}{{ ' ' + message.tool_call_id if message.tool_call_id }}]"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    def __init__(self, folder):
        self._rules, self._prompts = Path(folder, "rules.json"), Path(folder, "prompts.jsonl")

    def says(self, reply, after=None):
        """`after` has other replies, each for prompts that hold its key. The last that applies is taken."""
        self._rules.write_text(json.dumps({"": reply} | (after or {})))
        self._prompts.write_text("")

    @property
    def prompts(self):
        """Those that reached a worker since `says`."""
        return list(map(json.loads, self._prompts.read_text().splitlines()))

    def answer(self, prompt):
        with self._prompts.open("a") as file:
            print(json.dumps(prompt), file=file)
        return [reply for key, reply in json.loads(self._rules.read_text()).items() if key in prompt][-1]


@contextlib.contextmanager
def scripted(model, folder, *router_flags, context, api_key=None):
    """For a checkpoint with markers. The client also has `script`, and `add_worker`."""
    from support.mesh import HandMadeMesh  # which the worker need not import

    with HandMadeMesh(model, "--colocated", "--served-model-name", "tiny") as mesh:
        client = mesh.client
        mesh.start("registry")
        mesh.start("router", "--chat-template", TEMPLATE, *(["--api-key", api_key] if api_key else []), *router_flags)
        client.http.headers.update({"Authorization": f"Bearer {api_key}"} if api_key else {})

        def add_worker(total):
            mesh.start("attention", model, folder, context, command=[sys.executable, "-P", __file__])
            mesh.wait_ready(attention=total)

        client.script, client.add_worker, client.mesh = Script(folder), add_worker, mesh
        add_worker(1)
        yield client


class _Worker(AttentionServicer):
    def __init__(self, model, folder, context):
        self._tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        self._script = Script(folder)
        self._status = pb.Status(max_model_len=int(context))

    async def Serve(self, commands, context):
        await context.write(pb.Report(status=self._status))
        async for command in commands:
            for submit in command.submit:
                for output in self._outputs(submit):
                    await context.write(pb.Report(outputs=[output], status=self._status))
                    await asyncio.sleep(0.001)  # so that most tokens reach the client on their own

    def _outputs(self, submit):
        reply = self._script.answer(self._tokenizer.decode(list(submit.prompt), skip_special_tokens=False))
        tokens = self._tokenizer.encode(reply.replace(DIE, "") if submit.output else reply).ids
        for count, token in enumerate([*tokens, 0][: submit.max_tokens], 1):
            if self._tokenizer.id_to_token(token) == DIE:
                os._exit(1)
            if self._tokenizer.id_to_token(token) == FAIL:
                yield pb.Output(id=submit.id, end=pb.END_FAILED, error="the script fails here")
                return
            stops = not token or token in submit.stop_token_ids
            end = pb.END_STOP if stops else pb.END_LENGTH if count == submit.max_tokens else pb.END_UNSPECIFIED
            if count > len(submit.output):
                yield pb.Output(id=submit.id, token=token, end=end)
            if stops:
                return


async def _run(registry, *arguments):
    mesh = await Membership.find(registry, AccessConfig())
    server, port = rpc.mesh_server("127.0.0.1", 0, "the scripted worker", AccessConfig())
    add_AttentionServicer_to_server(_Worker(*arguments), server)
    await server.start()
    mesh.announce(state="ready")
    await mesh.join("attention", f"127.0.0.1:{port}", preferred_dtype="float32")
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_run(sys.argv[sys.argv.index("--registry") + 1], *sys.argv[-3:]))
