"""Writes completions and chunks in OpenAI's shapes."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxllm.base.errors import JaxllmError
from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.serve.dialects.dialect import Answering, Reply
from jaxllm.serve.dialects.errors import openai_error
from jaxllm.serve.dialects.openai_logprobs import Logprobs
from jaxllm.serve.dialects.writing import SLICE, encode, event, pieces

if TYPE_CHECKING:
    from jaxllm.serve.dialects.openai_request import OpenAIBody


class OpenAIReply(Reply):
    def __init__(self, body: "OpenAIBody", answering: Answering, chat: bool) -> None:
        self._body, self._chat = body, chat
        self._with_usage = body.stream_options.include_usage
        kind = "text_completion" if not self._chat else "chat.completion" + ".chunk" * body.stream
        name = f"{'chatcmpl' if self._chat else 'cmpl'}-{answering.request_id}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": answering.model}
        prompts, generations, tokenizer = body.prompts(), answering.generations, answering.tokenizer
        self._logprobs = [
            Logprobs(generation, prompts[index // body.n], tokenizer, body.return_tokens_as_token_ids)
            for index, generation in enumerate(generations)
            if generation.sampling.logprobs is not None
        ]
        no_text = bool(generations) and tokenizer is None
        self._with_ids = body.return_token_ids if "return_token_ids" in body.model_fields_set else no_text
        self._calls: defaultdict[int, dict[str, int]] = defaultdict(dict)  # for each choice, their places by id
        self._read = {index: one.prompt_length for index, one in enumerate(generations[:: body.n])}  # by prompt
        self._cached = self._written = self._reasoned = self._drafted = self._accepted = 0

    def whole(self, completions: Sequence[Completion]) -> bytes:
        choices = (self._choice(index, completion) for index, completion in enumerate(completions))
        start = [*pieces({**self._head, "choices": choices})][:-1]
        return b"".join([*start, b',"usage":', encode(self._usage()).encode(), b"}"])

    def event(self, index: int, chunk: Chunk) -> bytes:
        value: dict[str, Any] = {**self._head, "choices": [self._choice(index, chunk)]}
        if self._with_usage:
            value["usage"] = self._usage() if self._body.stream_options.continuous_usage_stats else None
        if len(chunk.logprobs or ()) + len(chunk.prompt_logprobs or ()) < SLICE:
            return event(value)
        return b"".join([b"data: ", *pieces(value | {"choices": iter(value["choices"])}), b"\n\n"])

    def end(self) -> bytes:
        usage = event({**self._head, "choices": [], "usage": self._usage()}) if self._with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: JaxllmError) -> bytes:
        return event(openai_error(error))

    def _choice(self, index: int, output: Chunk | Completion) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        if not self._chat:
            choice["text"] = output.text
        elif isinstance(output, Completion):
            choice["message"] = output.message
        else:
            choice["delta"] = self._delta(output, self._calls[index])
        if not self._body.include_reasoning:
            choice.get("message", choice.get("delta", {})).pop("reasoning_content", None)
        if self._logprobs:
            logprobs = self._logprobs[index]
            choice["logprobs"] = logprobs.for_chat(output) if self._chat else logprobs.for_text(output)
        if self._with_ids:
            choice["token_ids"] = output.token_ids
        self._written += len(output.token_ids)
        if usage := output.usage:
            self._read[index // self._body.n] = usage.prompt_tokens
            self._cached += usage.cached_tokens if index % self._body.n == 0 else 0
            self._reasoned += usage.reasoning_tokens
            self._drafted += usage.draft_tokens
            self._accepted += usage.accepted_tokens
        return choice

    @staticmethod
    def _delta(chunk: Chunk, places: dict[str, int]) -> dict[str, Any]:
        """Clients join all the strings of a call, so only its first part has the id and the name."""
        delta: dict[str, Any] = {"role": "assistant"} if chunk.prompt_token_ids else {}
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        for call in chunk.tool_calls:
            part = {"function": {"arguments": call.arguments}} if call.id in places else call
            delta.setdefault("tool_calls", []).append({"index": places.setdefault(call.id, len(places)), **part})
        return delta | {"content": chunk.text}

    def _usage(self) -> dict[str, Any]:
        read = sum(self._read.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": self._cached},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoned,
                "accepted_prediction_tokens": self._accepted,
                "rejected_prediction_tokens": self._drafted - self._accepted,
            },
        }
