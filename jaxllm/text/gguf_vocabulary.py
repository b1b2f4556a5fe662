"""Writes the tokenizer in a GGUF file's metadata as a model folder's files. The ids from a text are llama.cpp's."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.text import harmony
from jaxllm.text.gguf_words import WORDS, Words
from jaxllm.text.tokenizer_files import SPACE

log = logging.getLogger(__name__)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # in tokenizer.ggml.token_type

_TEMPLATES = {
    "tokenizer.chat_template": "chat_template.jinja",
    "tokenizer.chat_template.tool_use": "additional_chat_templates/tool_use.jinja",
}
# A file names one end token, or a few, so the others are known by their spelling.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>"),
    *("<end_of_utterance>", "</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>"),
    *(harmony.END, harmony.RETURN, harmony.CALL),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<fim-repo>", "<REPO>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def tokenizer_files(metadata: Mapping[str, Any], where: str) -> dict[str, bytes]:
    """The contents by name, or none if the file has no tokenizer. `where` names the file in errors."""
    vocabulary = _Vocabulary(metadata, where)
    if not vocabulary.model:
        return {}
    if vocabulary.model not in ("llama", "gpt2"):
        raise vocabulary.error(f"the tokenizer model {vocabulary.model!r:.60} is not implemented, only llama and gpt2")
    parts = _sentencepiece(vocabulary) if vocabulary.model == "llama" else _byte_level(vocabulary)
    # With this class, a reader takes tokenizer.json as it is.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **_named_tokens(vocabulary)}
    texts = {
        "tokenizer.json": json.dumps(
            {"version": "1.0", "added_tokens": _added(vocabulary), **parts}, ensure_ascii=False
        ),
        "tokenizer_config.json": json.dumps(config, ensure_ascii=False, indent=2),
        **{name: vocabulary.value(key, str, "") for key, name in _TEMPLATES.items()},
    }
    try:
        return {name: text.encode() for name, text in texts.items() if text}
    except UnicodeEncodeError:
        raise vocabulary.damaged("a token or a chat template is not UTF-8") from None


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """The ids that end generation, with EOS first. Damage is no error here, since --tokenizer may replace the rest."""
    try:
        return _Vocabulary(metadata, "").ends
    except InvalidArgument:
        eos = metadata.get("tokenizer.ggml.eos_token_id")
        return [eos] if type(eos) is int and 0 <= eos < 2**31 else []


class _Vocabulary:
    """The metadata, checked as it is read."""

    def __init__(self, metadata: Mapping[str, Any], where: str) -> None:
        self._metadata, self.where = metadata, where
        model = self.value("tokenizer.ggml.model", str, "")
        self.model: str = "" if model in ("none", "no_vocab") else model

    def error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.where}: {problem}; name the original model's tokenizer with --tokenizer")

    def damaged(self, problem: str) -> InvalidArgument:
        return self.error(f"its tokenizer is damaged ({problem})")

    def value(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(key, default)
        if value is not default and type(value) is not kind:
            raise self.damaged(f"{key} must be of type {kind.__name__}, found {value!r:.60}")
        return value

    def array(self, key: str, *kinds: type) -> list[Any]:
        values = self.value(key, list, None)
        if values is None:
            raise self.damaged(f"{key} is missing")
        if not set(map(type, values)).issubset(kinds):
            wrong = next(value for value in values if type(value) not in kinds)
            raise self.damaged(f"{key} must hold values of type {kinds[0].__name__}, found {wrong!r:.60}")
        return values

    def for_each_token(self, key: str, default: Any, *kinds: type) -> list[Any]:
        count = len(self.tokens)
        values = self.array(key, *kinds) if key in self._metadata else [default] * count
        if len(values) < count:
            raise self.damaged(f"{key} has {len(values)} values for {count} tokens")
        return values[:count]

    @cached_property
    def tokens(self) -> list[str]:
        return self.array("tokenizer.ggml.tokens", str)

    @cached_property
    def types(self) -> list[int]:
        return self.for_each_token("tokenizer.ggml.token_type", NORMAL, int)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Without the tokens that the converter made up to fill the embedding's spare rows."""
        kept = [(token, id) for id, token in enumerate(self.tokens) if token and token != f"[PAD{id}]"]
        ids = dict(kept)
        if not ids:
            raise self.damaged("tokenizer.ggml.tokens is empty")
        if len(ids) < len(kept):
            twice, _ = Counter(token for token, _ in kept).most_common(1)[0]
            raise self.damaged(f"the token {twice!r:.60} has several ids")
        return ids

    def role(self, name: str) -> int | None:
        """The id of a token such as "bos". As in llama.cpp, one that is out of range counts as absent."""
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name) if self.model == "llama" else None
        for id in (self.value(f"tokenizer.ggml.{name}_token_id", int, None), usual):
            if id is not None and 0 <= id < len(self.tokens) and self.tokens[id] in self.ids:
                return id
        return None

    @cached_property
    def is_harmony(self) -> bool:
        return all(token in self.ids for token in (harmony.END, harmony.RETURN, harmony.CALL))

    @cached_property
    def ends(self) -> list[int]:
        named = [id for id in map(self.role, _END_ROLES) if id is not None]
        spelled = {token: self.ids[token] for token in _ENDS if token in self.ids}
        # Outside its place in SentencePiece, this may be HTML's tag, as in Gemma and Qwen.
        if (tag := spelled.get("</s>", 2)) != 2 and self.types[tag] != CONTROL:
            del spelled["</s>"]
        parts_messages = self.ids[harmony.END] if self.is_harmony else None
        return [id for id in dict.fromkeys([*named, *spelled.values()]) if id != parts_messages]


def _added(vocabulary: _Vocabulary) -> list[dict[str, Any]]:
    """The tokens that are found in a text before the rest is cut up. The special ones stay out of answers."""
    ids, types = vocabulary.ids, vocabulary.types
    whole = {id for id in ids.values() if types[id] in (UNKNOWN, CONTROL, USER_DEFINED)}
    whole |= {ids[token] for token in (*_ENDS, *harmony.TOKENS) if token in ids}
    special = {*vocabulary.ends, *(map(ids.get, harmony.TOKENS) if vocabulary.is_harmony else ())}
    phi3 = re.search(
        "phi-?3", vocabulary.value("general.name", str, "").lower()
    )  # its tokens take the spaces after them
    return [
        {
            "id": id,
            "content": vocabulary.tokens[id],
            "special": id in special or types[id] in (UNKNOWN, CONTROL),
            "rstrip": bool(phi3) and vocabulary.tokens[id] not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for id in sorted(whole)
    ]


def _named_tokens(vocabulary: _Vocabulary) -> dict[str, str]:
    """A name makes a token special, so ordinary text gets none. Some files have a comma for BOS."""
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    ids = {name: id for name, role in roles.items() if (id := vocabulary.role(role)) is not None}
    return {
        name: vocabulary.tokens[id]
        for name, id in ids.items()
        if vocabulary.types[id] in (UNKNOWN, CONTROL) or re.fullmatch(r"<.+>|\[.+\]", vocabulary.tokens[id])
    }


def _surround(vocabulary: _Vocabulary, bos: bool) -> dict[str, Any]:
    """The post-processor, which adds BOS and EOS."""
    tokens = {}
    for role, default in (("bos", bos), ("eos", False)):
        if vocabulary.value(f"tokenizer.ggml.add_{role}_token", bool, default):
            if (id := vocabulary.role(role)) is None:
                raise vocabulary.damaged(f"it adds {role.upper()}, but tokenizer.ggml.{role}_token_id names no token")
            tokens[role] = {"id": role, "ids": [id], "tokens": [vocabulary.tokens[id]]}

    def around(text: str) -> list[dict[str, Any]]:
        parts = [part for part in ("bos", text, "eos") if part == text or part in tokens]
        return [{"Sequence" if part == text else "SpecialToken": {"id": part, "type_id": 0}} for part in parts]

    single, pair = around("A"), around("A") + around("B")
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def _sentencepiece(vocabulary: _Vocabulary) -> dict[str, Any]:
    """With a prefix, a space goes before the text and after each added token."""
    ids, unknown = vocabulary.ids, vocabulary.role("unknown")
    prefix = vocabulary.value("tokenizer.ggml.add_space_prefix", bool, True)
    marks = [{"type": "Prepend", "prepend": SPACE}] * prefix + [_replace(" ", SPACE)]
    unmarks = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    unmarks += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefix
    merges = [
        (piece[:i], piece[i:])
        for piece in _by_priority(vocabulary)
        for i in range(len(piece) - 1, 0, -1)
        if piece[:i] in ids and piece[i:] in ids
    ]
    fallback = {"byte_fallback": True, "unk_token": None if unknown is None else vocabulary.tokens[unknown]}
    return {
        "normalizer": {"type": "Sequence", "normalizers": marks},
        "post_processor": _surround(vocabulary, bos=True),
        "decoder": {"type": "Sequence", "decoders": unmarks},
        "model": {"type": "BPE", **fallback, "fuse_unk": True, "vocab": ids, "merges": merges},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _by_priority(vocabulary: _Vocabulary) -> list[str]:
    """SentencePiece joins the neighbours that make the piece with the best score, and of equals the leftmost.

    Runs of spaces have equal scores. With the longest first, the leftmost run grows until it is full.
    """
    ids, scores = vocabulary.ids, vocabulary.for_each_token("tokenizer.ggml.scores", 0.0, float, int)
    if len({scores[id] for id in ids.values() if vocabulary.types[id] == NORMAL}) == 1:
        # A file made from tokenizer.json has lost the scores. They fell with the id, and spaces came last.
        scores = [-id if token.strip(SPACE) else -len(scores) for id, token in enumerate(vocabulary.tokens)]
    return sorted(sorted(ids, key=len, reverse=True), key=lambda piece: -scores[ids[piece]])


def _byte_level(vocabulary: _Vocabulary) -> dict[str, Any]:
    words = _words(vocabulary)
    cuts = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in words.patterns
    ]
    letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, letters]},
        "post_processor": _surround(vocabulary, words.bos),
        "decoder": letters,
        "model": {"type": "BPE", "ignore_merges": words.whole, "vocab": vocabulary.ids, "merges": _merges(vocabulary)},
    }


def _words(vocabulary: _Vocabulary) -> Words:
    name = vocabulary.value("tokenizer.ggml.pre", str, "")
    if not name:
        log.warning(
            "%s does not say how to cut text into words (tokenizer.ggml.pre), so its answers may be worse; "
            "name the original model's tokenizer with --tokenizer",
            vocabulary.where,
        )
    elif name not in WORDS:
        raise vocabulary.error(f"the pre-tokenizer {name!r:.60} is not implemented")
    return WORDS[name or "default"]


def _merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for merge in dict.fromkeys(vocabulary.array("tokenizer.ggml.merges", str)):  # of repeats, the first counts
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.damaged(f"the merge {merge!r:.60} needs a token that it lacks")
        merges.append((left, right))
    return merges
