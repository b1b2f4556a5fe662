"""Writes an answer as a message of Anthropic's, or as its events."""

import json
from contextlib import suppress
from typing import Any

from jaxllm.base.errors import JaxllmError
from jaxllm.serve.dialects.blocks import Block, BlockReply, Holds
from jaxllm.serve.dialects.dialect import Answering
from jaxllm.serve.dialects.errors import anthropic_error
from jaxllm.serve.dialects.writing import named_event

_DELTAS = {
    Holds.REASONING: ("thinking_delta", "thinking"),
    Holds.TEXT: ("text_delta", "text"),
    Holds.CALL: ("input_json_delta", "partial_json"),
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class AnthropicReply(BlockReply):
    def __init__(self, answering: Answering) -> None:
        super().__init__()
        (self._generation,) = answering.generations
        self._head = {"id": f"msg_{answering.request_id}", "type": "message", "role": "assistant"}
        self._head["model"] = answering.model

    def result(self) -> dict[str, Any]:
        return {**self._head, "content": [*map(_content, self.blocks)], **self._ending(), "usage": self._usage()}

    def begin(self) -> bytes:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return named_event("message_start", message=self._head | empty)

    def open(self) -> bytes:
        return named_event("content_block_start", index=len(self.blocks) - 1, content_block=_content(self.blocks[-1]))

    def add(self, piece: str) -> bytes:
        kind, key = _DELTAS[self.blocks[-1].holds]
        return named_event("content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, key: piece})

    def close(self, last: bool) -> bytes:
        return named_event("content_block_stop", index=len(self.blocks) - 1)

    def end(self) -> bytes:
        return named_event("message_delta", delta=self._ending(), usage=self._usage()) + named_event("message_stop")

    def failure(self, error: JaxllmError) -> bytes:
        return named_event("error", error=anthropic_error(error)["error"])

    def _ending(self) -> dict[str, Any]:
        assert self.last and self.last.finish_reason
        stop = self._generation.stop_string if self.last.finish_reason == "stop" else None
        return {"stop_reason": "stop_sequence" if stop else _REASONS[self.last.finish_reason], "stop_sequence": stop}

    def _usage(self) -> dict[str, int]:
        """Here the input's count leaves out what came from the cache."""
        usage, cached = self.last and self.last.usage, self._generation.cached_tokens
        return {
            "input_tokens": self._generation.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens if usage else 0,
        }


def _content(block: Block) -> dict[str, Any]:
    if block.holds is Holds.TEXT:
        return {"type": "text", "text": block.text}
    if block.holds is Holds.REASONING:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    with suppress(ValueError, RecursionError):  # they have not begun, or max_tokens cut them short
        arguments = json.loads(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
