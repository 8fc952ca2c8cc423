"""Text to tokens and back, with the model's own tokenizer."""

import functools
import re
from array import array
from collections.abc import Sequence

from afmesh.router.text.pieces import encode_in_pieces
from afmesh.router.text.template import ChatTemplate
from afmesh.spec.source import ModelSource
from afmesh.spec.tokenizer_files import BYTE_SPELLINGS, load_tokenizer
from afmesh.spec.vocabulary import is_marker

_TO_LATIN_1 = {character: byte for byte, character in BYTE_SPELLINGS.items()}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, source: ModelSource, chat_template: str | None = None, pictures: bool = False) -> None:
        tokenizer = load_tokenizer(source)
        self.template = ChatTemplate(tokenizer, chat_template, pictures)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = tokenizer.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special = {index for index, token in added.items() if token.special}
        # Those that a grammar must name by their ids.
        self.markers: dict[str, int] = {t.content: i for i, t in added.items() if t.special or is_marker(t.content)}
        self.size: int = self._backend.get_vocab_size()
        self.anchor = self.encode("a", False)  # a context after which every token is spelled in full
        framed = self.encode("a", True)
        self.added_in_front = next((at for at, token in enumerate(framed) if token in self.anchor), 0)  # such as BOS
        self._frame = framed[: self.added_in_front], framed[self.added_in_front + len(self.anchor) :]
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stop the streams.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_long(self, text: str, add_special_tokens: bool, most: float) -> Sequence[int] | None:
        """As `encode`, in little memory. Gives up with None if, before the text ends, it has over `most` tokens."""
        front, back = self._frame if add_special_tokens else ((), ())
        ids = encode_in_pieces(functools.partial(self.encode, add_special_tokens=False), text, most)
        return None if ids is None else array("i", front) + ids + array("i", back)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def is_text(self, token: int) -> bool:
        """False for special tokens, and for ids that only pad the logits."""
        return token not in self.special and self._backend.id_to_token(token) is not None

    def _token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text, which may be a part of a character."""
        text = self.decode([*self.anchor, token]).removeprefix(self.decode(self.anchor))
        if "\ufffd" not in text or "\ufffd" in (piece := str(self._backend.id_to_token(token))):
            return text.encode()
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.translate(_TO_LATIN_1).encode("latin-1", "replace")
