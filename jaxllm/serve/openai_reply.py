"""Writes completions and chunks in OpenAI's shapes."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from jaxllm.engine.outputs import Chunk, Completion, Usage
from jaxllm.serve.openai_request import ChatBody, OpenAIBody
from jaxllm.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_encode = json.JSONEncoder(separators=(",", ":")).encode

Scored = tuple[int, float | None, dict[int, float]]  # a token, its log-probability and the likeliest in its place


class Reply:
    """The answer to one request: `whole`, or an `event` for each chunk and then `end`."""

    def __init__(self, body: OpenAIBody, request_id: str, model: str, tokenizer: Tokenizer | None) -> None:
        self._body, self._chat = body, isinstance(body, ChatBody)
        self._with_usage = body.stream_options.include_usage
        self._tokenizer = tokenizer
        kind = "text_completion" if not self._chat else "chat.completion" + ".chunk" * body.stream
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._usages: dict[int, Usage] = {}
        self._offsets: Counter[int] = Counter()

    def whole(self, completions: Sequence[Completion]) -> bytes:
        choices = [self._choice(index, completion) for index, completion in enumerate(completions)]
        return _encode({**self._head, "choices": choices, "usage": self._usage()}).encode()

    def event(self, index: int, chunk: Chunk) -> bytes:
        usage = {"usage": None} if self._with_usage else {}
        return event({**self._head, "choices": [self._choice(index, chunk)], **usage})

    def end(self) -> bytes:
        usage = event({**self._head, "choices": [], "usage": self._usage()}) if self._with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _choice(self, index: int, output: Chunk | Completion) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        if self._chat:
            role = {"role": "assistant"} if output.prompt_token_ids else {}
            choice["delta" if self._body.stream else "message"] = {**role, "content": output.text}
        else:
            choice["text"] = output.text
        if output.logprobs is not None:
            scored: list[Scored] = [*zip(output.token_ids, output.logprobs, output.top_logprobs or (), strict=True)]
            choice["logprobs"] = (
                self._chat_logprobs(scored) if self._chat else self._text_logprobs(index, output, scored)
            )
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        if output.usage:
            self._usages[index] = output.usage
        return choice

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        prompts = [usage for index, usage in self._usages.items() if index % self._body.n == 0]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(usage.completion_tokens for usage in self._usages.values())
        details = {"cached_tokens": sum(usage.cached_tokens for usage in prompts)}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": details,
        }

    def _chat_logprobs(self, scored: Iterable[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: Any) -> dict[str, Any]:
            return {"token": self._spell(token), "logprob": max(_LOWEST, logprob), "bytes": list(self._bytes(token))}

        content = [
            {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in scored
        ]
        return {"content": content}

    def _text_logprobs(self, index: int, output: Chunk | Completion, scored: list[Scored]) -> dict[str, Any]:
        if output.prompt_logprobs is not None:
            logprobs = [None, *output.prompt_logprobs]
            tops: list[dict[int, float]] = [{}, *(output.prompt_top_logprobs or ())]
            scored = [*zip(output.prompt_token_ids, logprobs, tops, strict=True), *scored]
        return {
            "tokens": [self._spell(token) for token, _, _ in scored],
            "token_logprobs": [None if logprob is None else max(_LOWEST, logprob) for _, logprob, _ in scored],
            "top_logprobs": [
                None if value is None else self._top(top | {token: value}) for token, value, top in scored
            ],
            "text_offset": [self._advance(index, token, output) for token, _, _ in scored],
        }

    def _top(self, top: dict[int, float]) -> dict[str, float]:
        spelled: dict[str, float] = {}
        for token, logprob in top.items():
            spelled.setdefault(self._spell(token), max(_LOWEST, logprob))  # two ids can have one spelling
        return spelled

    def _advance(self, index: int, token: int, output: Chunk | Completion) -> int:
        """Where a token starts in its choice's text."""
        offset, data, opening = self._offsets[index], self._bytes(token), bool(output.prompt_token_ids)
        if self._tokenizer and token in self._tokenizer.special_ids:
            data = data if opening and output.text.startswith(self._spell(token), offset) else b""
        elif opening and not offset and output.text and not output.text.startswith(" "):
            data = data.removeprefix(b" ")  # SentencePiece puts it there
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)  # the bytes that start a character
        return offset

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _spell(self, token: int) -> str:
        data = self._bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def event(value: dict[str, Any]) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()
