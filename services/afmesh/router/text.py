"""Text and messages to tokens, with the model's own tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any

from afmesh.models.source import ModelSource
from afmesh.runtime.errors import InvalidRequest, StartupError

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        from transformers import AutoTokenizer

        found = [path for name in _FILES if (path := source.find(name))]
        if not any(path.name == "tokenizer.json" for path in found):
            found = [path for name in _OLDER_FILES if (path := source.find(name))]
        if not found:
            raise StartupError(f"{source.name} has no tokenizer: name one with --tokenizer")
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(found[0].parent, trust_remote_code=False)
        except Exception as error:  # whatever a damaged file makes the loader raise
            raise StartupError(f"cannot load the tokenizer of {source.name}: {error}") from None
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self._special = {index for index, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self.longest_token = max(map(len, self._backend.get_vocab()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stop the streams.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def is_text(self, token: int) -> bool:
        """False for special tokens, and for ids that only pad the logits."""
        return token not in self._special and self._backend.id_to_token(token) is not None

    def render(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template: use a plain prompt", param="messages")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and may raise anything at messages it does not expect
            raise InvalidRequest(f"the chat template refused these messages: {error}", param="messages") from None
