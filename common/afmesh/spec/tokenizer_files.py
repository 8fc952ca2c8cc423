"""Loads a tokenizer from its data. No code from a model's repository is run."""

import base64
import codecs
import inspect
import json
import logging
from pathlib import Path
from typing import Any

from afmesh.runtime.errors import StartupError
from afmesh.runtime.scratch import scratch_folder
from afmesh.spec.source import ModelSource

log = logging.getLogger(__name__)

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_ADDED = "added_tokens.json"  # which a tokenizer.json includes, so the hub is not asked for it then
DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # a token that stands inside DeepSeek V3.2's tags
_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"), ("tiktoken.model",))

# Byte-level vocabularies spell a printable byte as its Latin-1 character, and number the others from U+0100.
BYTE_SPELLINGS = {byte: 0x100 + index for index, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}

# A tiktoken file does not say how text is cut into words. This is Moonshot's way, for all Kimi models.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
KIMI_WORDS = "|".join(
    [
        r"\p{Han}+",
        *(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")),
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def load_tokenizer(source: ModelSource) -> Any:
    """transformers' tokenizer. It is given clean copies of the files, and nothing else that lies beside them."""
    vocabulary = next((names for names in _VOCABULARIES if all(map(source.find, names))), None)
    if vocabulary is None:
        raise StartupError(f"{source.name} has no tokenizer: name one with --tokenizer")
    settings = {name: source.read_json(name) for name in _SETTINGS}
    if "tokenizer.json" not in vocabulary or source.require("tokenizer.json").with_name(_ADDED).exists():
        settings[_ADDED] = source.read_json(_ADDED)
    own = settings["tokenizer_config.json"]
    own.pop("auto_map", None)
    own["chat_template"] = _templates(source) or own.get("chat_template")
    with scratch_folder("afmesh-tokenizer-") as folder:
        for name in vocabulary:
            (folder / name).write_bytes(source.require(name).read_bytes().removeprefix(codecs.BOM_UTF8))
        for name in filter(settings.get, settings):
            (folder / name).write_text(json.dumps(settings[name]))
        try:
            tokenizer = _load(source, folder, own)
        except Exception as error:  # whatever a damaged file makes the loader raise
            raise StartupError(f"cannot load the tokenizer of {source.name}: {error}") from None
    tokenizer.name_or_path = source.name
    if not tokenizer.chat_template and DSML in tokenizer.get_added_vocab():
        log.info("the model has no chat template: afmesh has its own for DeepSeek V3.2")
        tokenizer.chat_template = Path(__file__).with_name("deepseek_v32.jinja").read_text("utf-8")
    return tokenizer


def _templates(source: ModelSource) -> str | list[dict[str, str]]:
    if (default := source.find("chat_template.jinja")) is None:
        return ""
    others = {path.stem: path for path in default.parent.glob("additional_chat_templates/*.jinja")}
    named = [{"name": name, "template": read_text(path)} for name, path in (others | {"default": default}).items()]
    return named if others else named[0]["template"]


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path} as UTF-8: {error}") from None


def _load(source: ModelSource, folder: Path, settings: dict[str, Any]) -> Any:
    """A class that transformers picks by a label builds a pipeline of its own, and drops the file's."""
    import transformers

    label, file = str(settings.get("tokenizer_class")), folder / "tokenizer.json"
    if (ranks := folder / "tiktoken.model").exists():
        if label != "TikTokenTokenizer":
            raise ValueError(f"only its own code knows how {label} cuts text: name a tokenizer.json with --tokenizer")
        _from_tiktoken(ranks, settings.get("added_tokens_decoder") or {}).save(str(file))
        ranks.unlink()
    if not file.exists():
        (folder / "config.json").write_text(json.dumps({"model_type": source.config().get("model_type")}))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # A SentencePiece file leaves it to this class's settings where a space is put before a text.
    like_llama = label.startswith("LlamaTokenizer") and b'"ByteLevel"' not in file.read_bytes()
    tokenizer = (transformers.LlamaTokenizer if like_llama else transformers.TokenizersBackend).from_pretrained(folder)
    # Old folders leave the names of special tokens to the class.
    labelled: Any = getattr(transformers, label.removesuffix("Fast"), object)
    for name, parameter in inspect.signature(labelled.__init__).parameters.items():
        unnamed = name in ("bos_token", "eos_token", "unk_token") and name not in settings
        if unnamed and getattr(tokenizer, name) is None and parameter.default in tokenizer.get_added_vocab():
            setattr(tokenizer, name, parameter.default)
    return tokenizer


def _from_tiktoken(path: Path, added: dict[str, dict[str, Any]]) -> Any:
    """Each line has a token and its rank, which is its id. Any two tokens merge if they make one, by its rank."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    lines = filter(None, map(bytes.split, path.read_bytes().splitlines()))
    ranks = {base64.b64decode(token).decode("latin-1").translate(BYTE_SPELLINGS): int(rank) for token, rank in lines}
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(KIMI_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    for index in range(len(ranks), max(map(int, added), default=0) + 1):
        token = added.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
    return tokenizer
