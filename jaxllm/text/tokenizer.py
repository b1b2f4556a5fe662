"""Text to token ids and back."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.base.abandon import check_abandoned
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.text.chat import ChatTemplate, find_templates
from jaxllm.text.tokenizer_files import read_backend

LONG_TEXT = 1024  # characters; from here on, encoding is worth a hand-over of the GIL
_PIECE = 2**15  # characters

# Byte-level vocabularies spell printable bytes as themselves, and the others with the letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_OF_PIECE = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class Tokenizer:
    """Safe to share between threads. Decoding joins each token's bytes, so a stream and `decode` always agree."""

    def __init__(
        self, backend: tokenizers.Tokenizer, template: ChatTemplate, bos_token_id: int | None, eos_token_id: int | None
    ) -> None:
        self.bos_token_id, self.eos_token_id = bos_token_id, eos_token_id
        self._backend = backend
        _keep_spaces_in_offsets(backend.post_processor)
        self.template = template
        self._added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self.added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self._join = backend.decoder.decode if backend.decoder else " ".join
        self._byte_level = self._join(["a", "Ġ"]) == "a "
        self._byte_fallback = self._join(["a", "<0x41>"]) == "aA"
        self._bytes: dict[int, bytes] = {}

    @cached_property
    def max_token_chars(self) -> int:
        """The length of the longest token."""
        return max(map(len, self._backend.get_vocab()), default=1)

    def difference(self, other: "Tokenizer") -> str | None:
        """The first id that it spells unlike `other`. Special tokens may differ, as spare ones often do."""
        own, theirs = ({id: piece for piece, id in each._backend.get_vocab().items()} for each in (self, other))
        for id in sorted((own.keys() - self.special_ids) | (theirs.keys() - other.special_ids)):
            # A GGUF file writes some tokens with a space where the original has a mark for one.
            if own.get(id) != theirs.get(id) and self.token_bytes(id) != other.token_bytes(id):
                found, wanted = (repr(pieces[id]) if id in pieces else "absent" for pieces in (own, theirs))
                return f"its token {id} is {found}, not {wanted}"
        return None

    def encode(self, text: str, add_special_tokens: bool = True, param: str = "text") -> list[int]:
        """`param` is the field that the text came from, for errors."""
        if not isinstance(text, str):
            raise refuse(param, "a string", text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            code = ord(text[error.start])
            cause = ", as from a byte that is not UTF-8" if 0xDC80 <= code <= 0xDCFF else ""
            raise InvalidArgument(
                f"the text has a lone surrogate, U+{code:04X}, at character {error.start}{cause}; send valid Unicode",
                param=param,
            ) from None
        try:
            if len(text) < LONG_TEXT:
                return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
            # Only the batch calls release the GIL.
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except Exception as error:  # tokenizers raises no narrower type
            raise InvalidArgument(
                f"the model's tokenizer cannot encode this text ({error}); send token ids", param=param
            ) from None

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text surely has more than so many tokens. It reads only as far as it must.

        Tokenizing takes over a hundred bytes of memory for each byte of text, so this goes in pieces. A cut can spoil
        the tokens on both its sides, and their characters are not counted.
        """
        count = 0
        for start in range(0, len(text) if len(text) > _PIECE else 0, _PIECE):
            check_abandoned()
            piece = text[start : start + _PIECE].encode(errors="replace").decode()
            count += len(self.encode(piece, add_special_tokens=False)) - 2 * self.max_token_chars
            if count > tokens:
                return True
        return False

    def token_starts(self, text: str) -> list[int]:
        """Where each token of `encode(text)` starts in the text. One that the tokenizer adds takes no room."""
        starts, reached = [], 0
        for start, stop in self._backend.encode_batch([text])[0].offsets:
            starts.append(min(start, reached) if stop else reached)
            reached = max(reached, stop)
        return list(accumulate(starts, max))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        kept = [i for i in ids if self.token_bytes(i) and not (skip_special_tokens and i in self.special_ids)]
        if not kept:
            return ""
        return (self.opening_bytes(kept[0]) + b"".join(map(self.token_bytes, kept[1:]))).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. Nothing, for an id that the tokenizer lacks."""
        data = self._bytes.get(token_id)
        if data is None:
            piece = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
            if piece is None:
                return b""
            data = self._bytes[token_id] = self._spell(token_id, piece)
        return data

    def opening_bytes(self, token_id: int) -> bytes:
        """What a token adds as the first of a text, where SentencePiece drops the space that it put there."""
        data = self.token_bytes(token_id)
        if self._byte_level or not data.startswith(b" "):
            return data
        return self._join([self._backend.id_to_token(token_id) or ""]).encode()

    def _spell(self, token_id: int, piece: str) -> bytes:
        if self._byte_level:
            if token_id in self._added or not _BYTE_OF_LETTER.keys() >= set(piece):
                return piece.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and piece in _BYTE_OF_PIECE:
            return _BYTE_OF_PIECE[piece]
        return self._join(["a", piece])[1:].encode()


def _keep_spaces_in_offsets(processor: Any) -> None:
    """This changes no id."""
    parts: Any = processor if isinstance(processor, tokenizers.processors.Sequence) else [processor]
    for one in parts:
        if hasattr(one, "trim_offsets"):
            one.trim_offsets = False


def load_tokenizer(
    file: Callable[[str], Path | None],
    chat_template: str | None = None,
    template_file: Callable[[str], Path | None] | None = None,
) -> Tokenizer | None:
    """None if the model has no tokenizer files. `chat_template` is a template's text or path.

    `template_file` finds the stored templates, if they are in another folder.
    """
    config = Settings.read(file("tokenizer_config.json"))
    loaded = read_backend(file, config)
    if loaded is None:
        if chat_template is not None:
            raise InvalidArgument("chat_template needs a tokenizer, and the model has none; name one with --tokenizer")
        return None
    backend, special_tokens = loaded
    if template_file:
        file, config = template_file, Settings.read(template_file("tokenizer_config.json"))
    template = ChatTemplate(*find_templates(file, config, chat_template), special_tokens)
    ends = (special_tokens.get(name) for name in ("bos_token", "eos_token"))
    return Tokenizer(backend, template, *(backend.token_to_id(token) if token else None for token in ends))
