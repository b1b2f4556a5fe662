"""Writes completions and chunks in OpenAI's shapes."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jaxllm.base.abandon import check_abandoned
from jaxllm.engine.generation import Generation
from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.serve.openai_logprobs import Logprobs
from jaxllm.serve.openai_request import ChatBody, OpenAIBody
from jaxllm.text.tokenizer import Tokenizer

_encode = json.JSONEncoder(separators=(",", ":")).encode
_SLICE = 512  # items of a list that are encoded in one call, during which no other thread runs


class Reply:
    """The answer to one request: `whole`, or an `event` for each chunk and then `end`."""

    def __init__(
        self,
        body: OpenAIBody,
        generations: Sequence[Generation],
        request_id: str,
        model: str,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._body, self._chat = body, isinstance(body, ChatBody)
        self._with_usage = body.stream_options.include_usage
        kind = "text_completion" if not self._chat else "chat.completion" + ".chunk" * body.stream
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        prompts = body.prompts()
        self._logprobs = [
            Logprobs(generation, prompts[index // body.n], tokenizer, body.return_tokens_as_token_ids)
            for index, generation in enumerate(generations)
            if generation.sampling.logprobs is not None
        ]
        self._read = sum(generation.prompt_length for generation in generations[:: body.n])  # a prompt counts once
        self._cached = self._written = self._drafted = self._accepted = 0

    def whole(self, completions: Sequence[Completion]) -> bytes:
        choices = (self._choice(index, completion) for index, completion in enumerate(completions))
        pieces = [*_pieces({**self._head, "choices": choices})]
        return b"".join([*pieces[:-1], b',"usage":', _encode(self._usage()).encode(), b"}"])

    def event(self, index: int, chunk: Chunk) -> bytes:
        value: dict[str, Any] = {**self._head, "choices": [self._choice(index, chunk)]}
        if self._with_usage:
            value["usage"] = self._usage() if self._body.stream_options.continuous_usage_stats else None
        if len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ()) < _SLICE:
            return event(value)
        return b"".join([b"data: ", *_pieces(value | {"choices": iter(value["choices"])}), b"\n\n"])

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
        if self._logprobs:
            logprobs = self._logprobs[index]
            choice["logprobs"] = logprobs.for_chat(output) if self._chat else logprobs.for_text(output)
        if self._body.return_token_ids:
            choice["token_ids"] = output.token_ids
        self._written += len(output.token_ids)
        if output.usage:
            self._cached += output.usage.cached_tokens if index % self._body.n == 0 else 0
            self._drafted += output.usage.draft_tokens
            self._accepted += output.usage.accepted_tokens
        return choice

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._read,
            "completion_tokens": self._written,
            "total_tokens": self._read + self._written,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._drafted - self._accepted,
            },
        }


def event(value: dict[str, Any]) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()


def _pieces(value: Any) -> Iterator[bytes]:
    """JSON in pieces of a modest size. An iterator becomes a list, whose items are made as they are written."""
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(key)}:".encode()
            yield from _pieces(item)
        yield b"}" if value else b"{}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            check_abandoned()
            yield b"," * bool(index)
            yield from _pieces(item)
        yield b"]"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _SLICE):
            yield (("," if start else "[") + _encode(value[start : start + _SLICE])[1:-1]).encode()
        yield b"]"
    else:
        yield _encode(value).encode()
