"""Small chat templates with the markup and the habits of each family's, and replies as its models write them."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import transformers

from support.checkpoints import VOCAB, wide

DSML = wide("|DSML|")
MARKERS = [
    *(f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *(f"<{slash}{word}>" for word in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")),
    *("<minimax:tool_call>", "</minimax:tool_call>", DSML),
    *(f"<|tool_call{word}|>" for word in ("s_section_begin", "s_section_end", "_begin", "_argument_begin", "_end")),
]


def copy_with_family_markers(model, folder, special=True):
    """With no chat template. `special` None leaves the markers to be spelled out."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    Path(folder, "chat_template.jinja").unlink()
    for path in Path(folder).glob("*token*.json"):  # gpt-oss goes on after a token of that name
        path.write_text(path.read_text().replace("<|end|>", "<|eos|>"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([] if special is None else MARKERS, special_tokens=bool(special))
    assert len(tokenizer) <= VOCAB
    tokenizer.save_pretrained(folder)
    return str(folder)


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _harmony(thought, text, calls):
    messages = [f"<|channel|>analysis<|message|>{thought}"] if thought else []
    messages += [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{text}"] if text else []
    for name, arguments in calls:
        messages.append(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_bare(arguments)}")
    return "<|end|><|start|>assistant".join(messages)


def _notation(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_notation(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_notation, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _gemma(thought, text, calls):
    written = "".join(f"<|tool_call>call:{name}{_notation(arguments)}<tool_call|>" for name, arguments in calls)
    return f"<|channel>thought\n{thought}\n<channel|>" * bool(thought) + text + written


def _tagged(call, argument, section="{}", separator="\n", think="{}\n</think>\n\n"):
    def write(thought, text, calls):
        written = [
            call.format(name, "".join(argument.format(k, _bare(v), _bare(type(v) is str)) for k, v in own.items()))
            for name, own in calls
        ]
        return think.format(thought) * bool(thought) + text + section.format(separator.join(written)) * bool(calls)

    return write


def _kimi(thought, text, calls):
    written = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{_bare(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    section = f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"
    return f"{thought}</think>" * bool(thought) + text + section * bool(calls)


_TOOLS = "{% for tool in tools or [] %}[tool {{ tool.function.name }}]{% endfor %}"
_CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"


def _template(phrases, on, off, switch="enable_thinking"):
    return (
        f"{{# {phrases} </think> #}}{_TOOLS}"
        "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}" + _CALLS + "{% endfor %}"
        f"{{% if add_generation_prompt %}}[assistant]{{{{ {off!r} if {switch} is false else {on!r} }}}}{{% endif %}}"
    )


# It shows a message's first call alone, takes reasoning or text beside it but not both, and needs descriptions.
HARMONY = (
    "Effort: {{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %}{{ '[tool ' + tool.function.name + tool.function.description + ']' }}"
    "{% for own in (tool.function.parameters or {}).get('properties', {}).values() if own.enum and 'default' in own %}"
    "{{ '=' + own.default }}{% endfor %}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{{ raise_exception('one or the other') if m.content and m.thinking }}"
    "{% set f = m.tool_calls[0].function %}({{ m.thinking or m.content }}|{{ f.name }} {{ f.arguments | tojson }})"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}{% endif %}<|end|>"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
# Results stand inside the model's turn, and before the text of the message that called for them.
GEMMA = (
    "{# <|tool_call> #}" + _TOOLS + "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.reasoning }}"
    + _CALLS + "{% for r in messages if r.tool_call_id in m.tool_calls | map(attribute='id') %}={{ r.content }}"
    "{% endfor %}{{ m.content }}{% endfor %}"
    "{% if messages[-1].role == 'tool' %}{{ '<|channel>thought\n' if enable_thinking }}"
    "{% elif add_generation_prompt %}[assistant]{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)  # fmt: skip


class Family(NamedTuple):
    format: str
    template: str | None  # None: the publisher has none
    reasoning: str  # with thinking switched on
    write: Callable[[str, str, list], str]  # a reply, from its thought, text and calls


_GLM = "<tool_call><arg_key>"
FAMILIES = {
    "gpt-oss": Family("gpt-oss", HARMONY, "optional", _harmony),
    "Gemma 4": Family("Gemma-4", GEMMA, "optional", _gemma),
    "GLM-4.5": Family(
        "GLM", _template(_GLM, "", "\n<think></think>"), "optional",
        _tagged(
            "\n<tool_call>{}\n{}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", separator="",
            think="\n<think>{}</think>\n",
        ),
    ),
    "GLM-5": Family(
        "GLM", _template(_GLM, "<think>", "</think>"), "open",
        _tagged(
            "<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>", separator="",
            think="{}</think>",
        ),
    ),
    "MiniMax-M2": Family(
        "MiniMax-M2", _template("<minimax:tool_call>", "<think>\n", "<think>\n"), "open",
        _tagged(
            '<invoke name="{}">\n{}</invoke>', '<parameter name="{}">{}</parameter>\n',
            "\n<minimax:tool_call>\n{}\n</minimax:tool_call>",
        ),
    ),
    "DeepSeek V3.2": Family(
        "DeepSeek-V3.2", None, "open",
        _tagged(
            f'<{DSML}invoke name="{{}}">\n{{}}</{DSML}invoke>',
            f'<{DSML}parameter name="{{0}}" string="{{2}}">{{1}}</{DSML}parameter>\n',
            f"\n\n<{DSML}function_calls>\n{{}}\n</{DSML}function_calls>", think="{}</think>",
        ),
    ),
    "Qwen3.5": Family(
        "Qwen3-Coder", _template("<tool_call><function=", "<think>\n", "<think>\n\n</think>\n\n"), "open",
        _tagged("<tool_call>\n<function={}>\n{}</function>\n</tool_call>", "<parameter={}>\n{}\n</parameter>\n"),
    ),
    "Kimi K2.5": Family(
        "Kimi-K2", _template("<|tool_calls_section_begin|>", "<think>", "<think></think>", "thinking"), "open", _kimi
    ),
}  # fmt: skip
