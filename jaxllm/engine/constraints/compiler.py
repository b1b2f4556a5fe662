"""Compiles grammars against a model's vocabulary, on the caller's thread, and remembers the latest."""

import re
import subprocess
import sys
import threading
from collections.abc import Collection
from concurrent.futures import Future
from functools import cached_property, lru_cache
from itertools import accumulate

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxllm.base.abandon import check_abandoned
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.constraints import trial
from jaxllm.engine.constraints.grammars import Grammar
from jaxllm.text.reply import marker_ids
from jaxllm.text.tokenizer import LONG_TEXT, Tokenizer

MAX_SECONDS = 10.0
CACHED = 128  # grammars

_LIMITS = LLParserLimits(verbose_errors=False)
_EXCERPT = re.compile(r"(?m)^ *(\d+ \| .*|\^+|<non-verbose/>)$")  # of the grammar, which may not be the user's own text
_PLACE = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")


class _Vocabulary:
    """What llguidance's TokenizerWrapper asks for. It adds an end token of its own, after the model's last token."""

    eos_token_id = bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._special = (tokenizer.special_ids - marker_ids(tokenizer)).union(end_tokens)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(self._special)
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens with exactly these bytes, for text that a grammar forces. The tokenizer's own, if it has such.

        It may normalize a text, find a special token in it, or put a space before it. A lead takes that space.
        """
        if not hasattr(self, "compiled"):  # the wrapper is only finding out whether this takes bytes
            return []
        for lead in ("", "\n") if len(data) < 16 * LONG_TEXT else ():
            ids = self._tokenizer.encode(lead + data.decode(), add_special_tokens=False)
            pieces = [self.tokens[i] if i < len(self.tokens) and i not in self._special else b"" for i in ids]
            sizes = [*accumulate(map(len, reversed(pieces)))]
            count = sizes.index(len(data)) + 1 if len(data) in sizes else 0
            if count and all(pieces[-count:]) and b"".join(pieces[-count:]) == data:
                return ids[-count:]
        return self.compiled.greedy_tokenize(data.decode())


class Compiler:
    """Safe to use from any thread. What it returns is shared, and must be copied before it takes a token."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._arguments = tokenizer, vocab_size, end_tokens
        self._lock, self._places = threading.Lock(), threading.Semaphore(2)
        self._entry = lru_cache(CACHED)(lambda grammar: (threading.Lock(), Future[LLMatcher]()))

    def prepare(self) -> LLTokenizer:
        """Index the vocabulary. That holds the interpreter for up to a second, so a server does it as it starts."""
        with self._lock:
            return self._vocabulary.compiled

    def compile(self, grammar: Grammar) -> LLMatcher:
        """Callers with the same grammar wait for the first. If that one leaves or fails, the next tries."""
        with self._lock:
            turn, result = self._entry(grammar)
        with turn:
            if not result.done():
                with self._places:
                    check_abandoned()
                    result.set_result(self._compile(grammar))
        return result.result()

    @cached_property
    def _vocabulary(self) -> _Vocabulary:
        return _Vocabulary(*self._arguments)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        text = _tried(grammar) if grammar.needs_trial else grammar.text
        matcher = LLMatcher(self.prepare(), text, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the dearest, and shows a grammar that allows nothing
        if matcher.is_error():
            raise unusable(grammar.param, matcher.get_error())
        return matcher


def _tried(grammar: Grammar) -> str:
    command = [sys.executable, "-P", trial.__file__, *["--gbnf"] * grammar.gbnf]
    try:
        ended = subprocess.run(command, input=grammar.text.encode(), capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        raise unusable(grammar.param, f"it did not compile in {MAX_SECONDS:g} s; simplify it") from None
    if ended.returncode == trial.INVALID:
        raise unusable(grammar.param, ended.stdout.decode())
    if ended.returncode < 0:
        raise unusable(grammar.param, "its references go too deep, or it takes too much memory; simplify it")
    if ended.returncode:
        raise RuntimeError(f"{trial.__file__} failed: {ended.stderr.decode(errors='replace')}")
    return ended.stdout.decode()


def unusable(param: str, reason: str) -> InvalidArgument:
    if reason.startswith("NoExtension") or "doesn't satisfy the grammar; forced bytes" in reason:
        reason = "no token can continue it"
    reason = " ".join(_EXCERPT.sub("", reason if param == "grammar" else _PLACE.sub("", reason)).split())
    reason = reason if len(reason) <= 500 else f"{reason[:250]} ... {reason[-250:]}"
    return InvalidArgument(f"cannot use {param}: {reason}", param=param)
