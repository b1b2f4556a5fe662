"""Writes one choice's log-probabilities in OpenAI's two shapes."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxllm.engine.generation import Generation
from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.text.spans import OutputSpans, Span, prompt_spans
from jaxllm.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _Entry(NamedTuple):
    token: int
    logprob: float | None  # the first token of a prompt has none
    top: dict[int, float]
    span: Span


class Logprobs:
    """Give it each output of the choice in turn. A token's entry waits as long as its text does."""

    def __init__(self, generation: Generation, prompt: Any, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._generation, self._tokenizer, self._as_ids = generation, tokenizer, as_ids
        self._prompt_text = prompt if isinstance(prompt, str) else None
        self._spans: OutputSpans | None = None
        self._waiting: deque[tuple[int, float, dict[int, float]]] = deque()

    def for_chat(self, output: Chunk | Completion) -> dict[str, Any]:
        def item(token: int, logprob: Any, spelling: bytes, written: bytes) -> dict[str, Any]:
            return {"token": self._spell(token, spelling), "logprob": max(_LOWEST, logprob), "bytes": list(written)}

        content = []
        for token, logprob, top, span in self._entries(output):
            others = [item(other, value, *[self._bytes(other)] * 2) for other, value in top.items()]
            own = item(token, logprob, span.spelling, span.written)
            content.append(own | {"top_logprobs": [own if t == token else x for t, x in zip(top, others, strict=True)]})
        return {"content": content}

    def for_text(self, output: Chunk | Completion) -> dict[str, Any]:
        entries = self._entries(output)
        return {
            "tokens": [self._spell(entry.token, entry.span.spelling) for entry in entries],
            "token_logprobs": [None if entry.logprob is None else max(_LOWEST, entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [entry.span.offset for entry in entries],
        }

    def _entries(self, output: Chunk | Completion) -> list[_Entry]:
        entries, generation = list[_Entry](), self._generation
        if (ids := output.prompt_token_ids) and self._tokenizer:
            follows_text = bool(generation.sampling.stop) and not generation.reader  # which takes parts out of it
            self._spans = OutputSpans(self._tokenizer, ids, len(generation.echo), follows_text)
        if output.prompt_logprobs is not None:
            spans = prompt_spans(self._tokenizer, ids, self._prompt_text) if self._tokenizer else _no_spans(ids)
            tops: list[dict[int, float]] = [{}, *(output.prompt_top_logprobs or ())]
            entries += map(_Entry, ids, [None, *output.prompt_logprobs], tops, spans)
        self._waiting += zip(output.token_ids, output.logprobs or (), output.top_logprobs or (), strict=True)
        if self._spans:
            for token in output.token_ids:
                self._spans.add(token, ends=token in generation.end_tokens)
        finished = output.finish_reason is not None
        spans = self._spans.settle(output.text, finished) if self._spans else _no_spans(output.token_ids)
        return entries + [_Entry(*self._waiting.popleft(), span) for span in spans]

    def _top(self, entry: _Entry) -> dict[str, float] | None:
        """Two ids can have one spelling. The chosen one has it, or else the likelier."""
        if entry.logprob is None:
            return None
        own, spelled = self._spell(entry.token, entry.span.spelling), dict[str, float]()
        for token, logprob in entry.top.items():
            name = own if token == entry.token else self._spell(token, self._bytes(token))
            spelled.setdefault(name, max(_LOWEST, logprob))
        return spelled | {own: max(_LOWEST, entry.logprob)}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _spell(self, token: int, data: bytes) -> str:
        if self._as_ids or not self._bytes(token):
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _no_spans(tokens: Iterable[int]) -> list[Span]:
    return [Span(0, b"", b"") for _ in tokens]
