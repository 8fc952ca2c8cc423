"""Reads a config.json and keeps track of the keys that no family has asked for."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from afmesh.runtime.errors import StartupError

T = TypeVar("T", int, float, bool, str)

# Keys that concern training, tooling or generation, and never a forward pass.
_IGNORED = {
    "architectures", "model_type", "auto_map", "use_cache", "initializer_range", "pretraining_tp", "is_llama_config",
    "output_router_logits", "output_attentions", "output_hidden_states", "return_dict", "router_aux_loss_coef",
    "gradient_checkpointing", "transformers.js_config", "id2label", "label2id", "unsloth_fixed",
    "router_jitter_noise", "aux_loss_alpha", "seq_aux", "ep_size", "chunk_size_feed_forward", "diversity_penalty",
    "encoder_no_repeat_ngram_size", "length_penalty", "max_length", "min_length", "no_repeat_ngram_size",
    "num_beam_groups", "num_beams", "num_return_sequences", "repetition_penalty", "temperature", "top_k", "top_p",
    "typical_p",
}  # fmt: skip
_IGNORED_SUFFIXES = ("_token_id", "_version", "_dropout", "_pdrop")


class ConfigReader:
    def __init__(self, values: Mapping[str, Any], prefix: str = "", file: str = "config.json") -> None:
        self._file = file
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()
        self._sections: dict[str, ConfigReader] = {}

    def _take(self, names: str) -> tuple[str, Any]:
        """The first of several spellings, separated by spaces, that has a value."""
        spellings = names.split()
        self._read.update(spellings)
        name = next((name for name in spellings if self._values.get(name) is not None), spellings[0])
        return self._prefix + name, self._values.get(name)

    def get(self, names: str, default: T, *, or_zero: bool = False) -> T:
        """A value of the default's type. Numbers must be positive."""
        name, value = self._take(names)
        if value is None:
            return default
        if or_zero and value == 0:
            return type(default)()
        kind: Any = type(default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (kind in (int, float) and not 0 < value < math.inf):
            wanted = {int: "a positive integer", float: "a positive number", bool: "true or false", str: "a string"}
            raise StartupError(f"{self._file}: {name} must be {wanted[kind]}, not {value!r}")
        checked: T = value
        return checked

    def _required(self, names: str, zero: T) -> T:
        if not (value := self.get(names, zero)):
            raise StartupError(f"{self._file} lacks {self._prefix}{names.split()[0]}")
        return value

    def size(self, names: str) -> int:
        return self._required(names, 0)

    def number(self, names: str) -> float:
        return self._required(names, 0.0)

    def indices(self, names: str) -> list[int]:
        """A list of integers, or a string of them with commas between."""
        name, value = self._take(names)
        if isinstance(value, str) and all(item.strip().isdecimal() for item in value.split(",")):
            value = [int(item) for item in value.split(",")]
        if value is not None and not (isinstance(value, list) and all(type(item) is int for item in value)):
            raise StartupError(f"{self._file}: {name} must be a list of integers, not {value!r}")
        return value or []

    def words(self, names: str) -> list[str]:
        """A list of strings, or of such lists."""
        name, value = self._take(names)
        nested: list[Any] = value if isinstance(value, list) else [] if value is None else [None]
        words = [word for item in nested for word in (item if isinstance(item, list) else [item])]
        if not all(isinstance(word, str) for word in words):
            raise StartupError(f"{self._file}: {name} must be a list of strings, not {value!r}")
        return words

    def one_of(self, name: str, *supported: T) -> T:
        self.only(name, *supported)
        return self._required(name, type(supported[0])())

    def equals(self, names: str, value: object) -> bool:
        return bool(self._take(names)[1] == value)

    def error(self, name: str, problem: str) -> StartupError:
        return StartupError(f"{self._file}: {self._prefix}{name} {problem}")

    def kinds(self, names: str, layers: int, *supported: str) -> list[str]:
        """A word for each layer, or nothing. A model may be cut to its first layers."""
        self.only(names, *supported)
        name, value = self._take(names)
        if value is not None and not (isinstance(value, list) and len(value) >= layers):
            raise StartupError(f"{self._file}: {name} must be a list with an entry for each of the {layers} layers")
        return (value or [])[:layers]

    def optional(self, names: str, default: int) -> int:
        """A size that null switches off, giving zero."""
        return self.get(names, 0 if self.has(names) else default, or_zero=True)

    def has(self, names: str) -> bool:
        return any(name in self._values for name in names.split())

    def was_read(self, name: str) -> bool:
        return name in self._read

    def only(self, names: str, *supported: Any) -> None:
        """Refuses a feature unless it is absent or has a supported value. A list must have only such values."""
        name, value = self._take(names)
        if value is not None and any(item not in supported for item in (value if isinstance(value, list) else [value])):
            raise StartupError(
                f"{self._file}: {name} = {value!r} is not supported, only {' or '.join(map(repr, supported))}"
            )

    def absent(self, names: str) -> None:
        """Refuses each of these features, unless it is switched off or the family has dealt with it."""
        for name in names.split():
            if name not in self._read and (value := self._take(name)[1]):
                raise StartupError(f"{self._file}: {self._prefix}{name} = {value!r} is not supported")

    def skip(self, names: str) -> None:
        """Accepts keys that have no effect, given what else was read."""
        self._take(names)

    def skip_the_rest(self) -> None:
        self._read.update(self._values)
        self._sections.clear()

    def section(self, names: str, default: Mapping[str, Any] | None = None) -> "ConfigReader":
        """Asking again gives the same reader."""
        return self._sections.setdefault(*self._child(*self._take(names), default))

    def entry(self, key: str) -> "ConfigReader":
        """A section of an object whose keys are data, and may have spaces."""
        return self._child(self._prefix + key, self._values[key])[1]

    def _child(self, name: str, value: object, default: Mapping[str, Any] | None = None) -> tuple[str, "ConfigReader"]:
        if value is not None and not isinstance(value, dict):
            raise StartupError(f"{self._file}: {name} must be an object, not {value!r}")
        return name, ConfigReader(value or default or {}, f"{name}.", self._file)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    @property
    def empty(self) -> bool:
        return not self._values

    def unread(self) -> list[str]:
        """Keys that switch something on and that nobody asked for."""
        own = [
            self._prefix + name
            for name, value in self._values.items()
            if value is not None and value is not False and value != {}
            if not (name in self._read or name in _IGNORED or name.startswith("_") or name.endswith(_IGNORED_SUFFIXES))
        ]
        return own + [name for section in self._sections.values() for name in section.unread()]
