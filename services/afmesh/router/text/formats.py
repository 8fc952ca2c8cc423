"""How each model family marks up its replies, and how to tell the family from its chat template."""

from dataclasses import replace

from afmesh.router.text.markup import PLAIN_JSON, QWEN_TAGS, CallFormat, Channels, Tags, Thought
from afmesh.spec.tokenizer_files import DSML


def _full_width(text: str) -> str:
    """DeepSeek's and Step-3's markers have full-width bars, and DeepSeek's a low block between words."""
    return text.translate({ord("|"): "\uff5c", ord("~"): "\u2581"})


def _marked(name: str, opener: str, closer: str, separator: str, *call_markers: str) -> CallFormat:
    markers = tuple(map(_full_width, call_markers))
    return CallFormat(name, (_full_width(opener),), _full_width(closer), separator=separator, call_markers=markers)


def _invoked(name: str, section: str, prefix: str, string_flag: str = "") -> CallFormat:
    """XML: a section that holds an `invoke` element for each call, which holds a `parameter` for each argument."""
    tags = _parameters(prefix)._replace(string_flag=string_flag)
    markers = (f'<{prefix}invoke name="', '">', tags.call_end)
    return CallFormat(name, (f"<{section}>",), f"</{section}>", separator="\n", call_markers=markers, tags=tags)


def _parameters(prefix: str) -> Tags:
    return Tags(f"<{prefix}parameter", ' name="', '">', f"</{prefix}parameter>", f"</{prefix}invoke>")


_DEEPSEEK = ("<|tool~calls~begin|>", "<|tool~calls~end|>")
_ANALYSIS = "<|channel|>analysis<|message|>"

# A template has the first format all of whose phrases occur in its source.
FORMATS = {
    ("<|channel|>", "<|message|>"): CallFormat(
        "gpt-oss",
        channels=Channels(
            "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", ("<|end|>", "<|call|>", "<|return|>")
        ),
        thought=Thought(
            _ANALYSIS, "<|end|>", empty=f"{_ANALYSIS}<|end|><|start|>assistant",
            efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
        ),
        turn_ends=("<|call|>", "<|return|>"),
    ),
    ("<|tool_call>",): CallFormat(
        "Gemma-4", ("<|tool_call>",), "<tool_call|>", separator="", before_name="call:", quote='<|"|>',
        thought=Thought("<|channel>", "<channel|>", label="thought", unasked=True),
        turn_ends=("<turn|>", "<|tool_response>"),
    ),
    ("<tool_call>", "<arg_key>"): CallFormat(
        "GLM", ("<tool_call>",), "</tool_call>", separator="\n", before_name="",
        tags=Tags("<arg_key>", "", "</arg_key>", "</arg_value>", "</tool_call>", value_opener="<arg_value>"),
        turn_ends=("<|user|>", "<|observation|>"),
    ),
    ("<minimax:tool_call>",): replace(
        _invoked("MiniMax-M2", "minimax:tool_call", ""), thought=Thought(empty="<think>\n\n</think>\n\n")
    ),
    (DSML, "function_calls"): _invoked("DeepSeek-V3.2", f"{DSML}function_calls", DSML, string_flag="string"),
    ("<steptml:invoke",): replace(
        _marked(
            "Step-3", "<|tool_calls_begin|>", "<|tool_calls_end|>", "",
            '<|tool_call_begin|>function<|tool_sep|><steptml:invoke name="', '">', "</steptml:invoke><|tool_call_end|>",
        ),
        tags=_parameters("steptml:"),
    ),
    ("<|tool_calls_section_begin|>",): CallFormat(
        "Kimi-K2", ("<|tool_calls_section_begin|>",), "<|tool_calls_section_end|>", separator="", ids="named",
        call_markers=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        turn_ends=("<|im_end|>",),
    ),
    (_full_width("['type'] + '<|tool~sep|>"),): _marked(
        "DeepSeek-V3", *_DEEPSEEK, "\n",
        "<|tool~call~begin|>function<|tool~sep|>", "\n```json\n", "\n```<|tool~call~end|>"
    ),
    (_full_width("<|tool~sep|>"),): _marked(
        "DeepSeek-V3.1", *_DEEPSEEK, "", "<|tool~call~begin|>", "<|tool~sep|>", "<|tool~call~end|>"
    ),
    ("[TOOL_CALLS]",): CallFormat("Mistral", ("[TOOL_CALLS]",), listed=True, ids="short"),
    ("<|tool_call|>",): CallFormat("Granite", ("<|tool_call|>", "<tool_call>"), listed=True),
    ("<function=",): CallFormat("Qwen3-Coder", ("<tool_call>",), "</tool_call>", separator="\n", tags=QWEN_TAGS),
    ("<tool_call>",): CallFormat(  # Qwen2.5-Coder has the same template, and writes the other two
        "Qwen", ("<tool_call>", "<tools>", "<function_call>"), "</tool_call>", separator="\n"
    ),
    ('"parameters": dictionary',): CallFormat("Llama", separator="; ", arguments_key="parameters"),
}  # fmt: skip


def format_of(template: str) -> CallFormat:
    return next((form for phrases, form in FORMATS.items() if all(text in template for text in phrases)), PLAIN_JSON)
