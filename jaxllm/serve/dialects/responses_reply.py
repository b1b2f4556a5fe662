"""Writes an answer as a response of OpenAI's /v1/responses, or as its events."""

import itertools
import time
from typing import Any

from jaxllm.base.errors import JaxllmError
from jaxllm.serve.dialects.blocks import BlockReply, Holds
from jaxllm.serve.dialects.dialect import Answering
from jaxllm.serve.dialects.errors import openai_error
from jaxllm.serve.dialects.writing import named_event

_PREFIXES = {Holds.REASONING: "rs", Holds.TEXT: "msg", Holds.CALL: "fc"}
_EVENTS = {Holds.REASONING: "reasoning_text", Holds.TEXT: "output_text", Holds.CALL: "function_call_arguments"}


class ResponsesReply(BlockReply):
    """`settings` are the fields of the request that a response repeats, and `names` those of namespaced tools."""

    def __init__(self, answering: Answering, settings: dict[str, Any], names: dict[str, dict[str, str]]) -> None:
        super().__init__()
        self._names = names
        self._id, self._numbers = answering.request_id, itertools.count()
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": answering.model, "store": False, "error": None, "incomplete_details": None, **settings}
        self._items: list[dict[str, Any]] = []  # of the blocks that are closed

    def result(self) -> dict[str, Any]:
        assert self.last and self.last.usage
        usage = self.last.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response(self._status, usage=counts, incomplete_details=details)

    def begin(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def open(self) -> bytes:
        added = self._event("output_item.added", output_index=len(self._items), item=self._item("in_progress"))
        return added + self._part_event("added")

    def add(self, piece: str) -> bytes:
        return self._text_event("delta", delta=piece)

    def close(self, last: bool) -> bytes:
        block = self.blocks[-1]
        whole = {"name": self._name["name"], "arguments": block.text}
        whole = whole if block.holds is Holds.CALL else {"text": block.text}
        events = self._text_event("done", **whole) + self._part_event("done")
        self._items.append(item := self._item(self._status if last else "completed"))
        return events + self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def end(self) -> bytes:
        return self._event(self._status, response=self.result())

    def failure(self, error: JaxllmError) -> bytes:
        """Some clients look for the one event, and some for the other."""
        inner = openai_error(error)["error"]
        fields = {key: inner[key] for key in ("code", "message", "param")}
        first = named_event("error", sequence_number=next(self._numbers), **fields, error=inner)
        code = "server_error" if inner["type"] == "server_error" else "invalid_prompt"
        return first + self._event("failed", response=self._response("failed", error=fields | {"code": code}))

    @property
    def _status(self) -> str:
        return "incomplete" if self.last and self.last.finish_reason == "length" else "completed"

    @property
    def _name(self) -> dict[str, str]:
        return self._names.get(name := self.blocks[-1].name, {"name": name})

    @property
    def _item_id(self) -> str:
        return f"{_PREFIXES[self.blocks[-1].holds]}_{self._id}_{len(self._items)}"

    def _response(self, status: str, **more: Any) -> dict[str, Any]:
        return self._head | {"status": status, "output": self._items, "usage": None, **more}

    def _item(self, status: str) -> dict[str, Any]:
        block, item = self.blocks[-1], {"id": self._item_id, "status": status}
        if block.holds is Holds.CALL:
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                **self._name,
                "arguments": block.text,
            }
        own: dict[str, Any] = (
            {"type": "message", "role": "assistant"}
            if block.holds is Holds.TEXT
            else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [self._part()] if block.pieces else []}

    def _part(self) -> dict[str, Any]:
        block = self.blocks[-1]
        extras = {"annotations": [], "logprobs": []} if block.holds is Holds.TEXT else dict[str, Any]()
        return {"type": _EVENTS[block.holds], "text": block.text, **extras}

    def _part_event(self, what: str) -> bytes:
        if self.blocks[-1].holds is Holds.CALL:
            return b""
        return self._item_event(f"content_part.{what}", content_index=0, part=self._part())

    def _text_event(self, what: str, **fields: Any) -> bytes:
        if (holds := self.blocks[-1].holds) is not Holds.CALL:
            fields |= {"content_index": 0} | ({"logprobs": []} if holds is Holds.TEXT else {})
        return self._item_event(f"{_EVENTS[holds]}.{what}", **fields)

    def _item_event(self, name: str, /, **fields: Any) -> bytes:
        return self._event(name, item_id=self._item_id, output_index=len(self._items), **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)
