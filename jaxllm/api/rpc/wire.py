"""Python values to protobuf messages and back. Each pair of functions serves the client and the server."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from typing import Any

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.lists import as_ids
from jaxllm.base.request_json import JsonReader
from jaxllm.engine.intake import is_chat
from jaxllm.engine.outputs import Chunk, Completion, Timing, Usage
from jaxllm.engine.sampling import SAMPLING_NAMES, Sampling
from jaxllm.text.tools import ToolCall, Tools, read_tools

_TO_THE_END = -1  # max_tokens=None


def pack_sampling(sampling: Sampling) -> pb.Sampling:
    values = {name: getattr(sampling, name) for name in SAMPLING_NAMES}
    if sampling.default_length:
        del values["max_tokens"]
    elif sampling.max_tokens is None:
        values["max_tokens"] = _TO_THE_END
    if sampling.seed is not None:
        values["seed"] = (sampling.seed + 2**63) % 2**64 - 2**63  # the engine reads seeds modulo 2**64
    if sampling.json_schema is not None:
        values["json_schema"] = json.dumps(sampling.json_schema, ensure_ascii=False).encode(errors="backslashreplace")
    if not sampling.min_tokens:  # an older server would refuse the field
        del values["min_tokens"]
    return pb.Sampling(**values)


def unpack_sampling(message: pb.Sampling) -> Sampling:
    values: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    for name, kind in (("stop", list), ("stop_token_ids", list), ("choices", list), ("logit_bias", dict)):
        if name in values:
            values[name] = kind(values[name])
    if values.get("max_tokens") == _TO_THE_END:
        values["max_tokens"] = None
    return Sampling(**values)


def unpack_adapter(request: Any) -> str | None:
    """The one that a request names, if it is of a kind that can."""
    request = getattr(request, "sampling", request)
    return request.adapter if hasattr(request, "adapter") and request.HasField("adapter") else None


def pack_tools(tools: Tools | None) -> pb.Tools | None:
    if tools is None:
        return None
    definitions, choice = json.dumps(tools.definitions), "" if tools.named else tools.mode
    return pb.Tools(definitions_json=definitions, choice=choice, name=tools.named, parallel=tools.parallel)


def unpack_tools(message: pb.Tools) -> Tools | None:
    if message.name and message.choice not in ("", "required"):
        raise InvalidArgument("tools has a name and a choice; give one of them", param="tool_choice")
    definitions = JsonReader().parse(message.definitions_json or "[]", "tools.definitions_json", "tools")
    choice = {"function": {"name": message.name}} if message.name else message.choice or None
    return read_tools(definitions, choice, message.parallel or not message.HasField("parallel"))


def pack_prompt(prompt: Any) -> dict[str, Any]:
    """The field of a request that holds this prompt."""
    if isinstance(prompt, str):
        return {"prompt": pack_text(prompt, "prompt")}
    if is_chat(prompt):
        return {"messages": pack_messages(prompt)}
    return {"token_ids": pack_ids(prompt, "prompt", "a list of integer token ids or a string")}


def unpack_prompt(request: pb.GenerateRequest | pb.ScoreRequest | pb.EmbedRequest) -> Any:
    given = [field.name for field, _ in request.ListFields() if field.name in ("prompt", "token_ids", "messages")]
    if len(given) > 1:
        raise InvalidArgument(f"the request has {' and '.join(given)}; give one of them", param=given[1])
    if request.messages:
        return unpack_messages(request.messages)
    return request.prompt if request.HasField("prompt") else list(request.token_ids)


def pack_text(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{name} has a lone surrogate at character {error.start}; send valid Unicode", param=name
        ) from None
    return text


def pack_ids(ids: Any, name: str, expected: str = "a list of integer token ids") -> list[int]:
    array = as_ids(ids, name, expected)
    if (array != array.astype("i4")).any():
        raise refuse(name, expected, ids)
    return array.tolist()


def pack_messages(messages: Iterable[Any]) -> list[pb.Message]:
    packed = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise refuse(name, "an object with a role and content", message)
        plain = {
            key: pack_text(text, "messages") for key in ("role", "content") if isinstance(text := message.get(key), str)
        }
        extra = {key: value for key, value in message.items() if key not in plain}
        packed.append(pb.Message(**plain, extra_json=pack_json(extra or None, name)))
    return packed


def unpack_messages(messages: Iterable[pb.Message]) -> list[dict[str, Any]]:
    reader = JsonReader()
    return [
        {key: getattr(message, key) for key in ("role", "content") if message.HasField(key)}
        | (unpack_json(message.extra_json, f"messages[{index}].extra_json", reader) or {})
        for index, message in enumerate(messages)
    ]


def pack_json(values: Any, name: str) -> str:
    """JSON text, since protobuf's Struct would turn integers into floats and reorder keys."""
    try:
        return "" if values is None else json.dumps({**values})
    except (TypeError, ValueError, RecursionError):
        raise refuse(name, "a mapping of values that JSON can hold", values) from None


def unpack_json(text: str, name: str, reader: JsonReader | None = None) -> dict[str, Any] | None:
    return (reader or JsonReader()).object(text, name, param=name) if text else None


def pack_output(output: Chunk | Completion, request_id: str, resumed: int) -> pb.GenerateResponse:
    reply = pb.GenerateResponse(
        request_id=request_id, text=output.text, token_ids=output.token_ids, resumed_tokens=resumed
    )
    if output.reasoning:
        reply.reasoning = output.reasoning
    for call in output.tool_calls:
        reply.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
    if output.prompt_token_ids:
        reply.prompt_token_ids.extend(output.prompt_token_ids)
    if output.logprobs is not None:
        reply.logprobs.extend(output.logprobs)
        reply.top_logprobs.extend(_pack_tops(output.top_logprobs))
        reply.prompt_logprobs.extend(output.prompt_logprobs or ())
        reply.prompt_top_logprobs.extend(_pack_tops(output.prompt_top_logprobs))
    if output.finish_reason and output.usage and output.timing:
        reply.finish_reason = output.finish_reason
        reply.usage.CopyFrom(pb.Usage(**asdict(output.usage)))
        reply.timing.CopyFrom(pb.Timing(**asdict(output.timing)))
    return reply


def unpack_output(reply: pb.GenerateResponse, sampling: Sampling) -> Chunk:
    """Protobuf cannot tell an empty list from none, so `sampling` says which log-probabilities were asked for."""
    calls = [ToolCall.of(call.id, call.name, call.arguments) for call in reply.tool_calls]
    more: dict[str, Any] = {"reasoning": reply.reasoning or None, "tool_calls": calls}
    if sampling.logprobs is not None:
        more.update(logprobs=list(reply.logprobs), top_logprobs=_unpack_tops(reply.top_logprobs))
        if sampling.echo and reply.prompt_token_ids:
            more["prompt_logprobs"] = list(reply.prompt_logprobs)
            more["prompt_top_logprobs"] = _unpack_tops(reply.prompt_top_logprobs)
    if reply.finish_reason:
        usage, timing = reply.usage, reply.timing
        more["finish_reason"] = reply.finish_reason
        more["usage"] = Usage(*(getattr(usage, field.name) for field in fields(Usage)))
        more["timing"] = Timing(timing.queued, timing.first_token, timing.total)
    return Chunk(reply.text, list(reply.token_ids), list(reply.prompt_token_ids), **more)


def _pack_tops(tops: list[dict[int, float]] | None) -> list[pb.TopLogprobs]:
    return [pb.TopLogprobs(token_ids=list(top), logprobs=list(top.values())) for top in tops or ()]


def _unpack_tops(tops: Iterable[pb.TopLogprobs]) -> list[dict[int, float]]:
    return [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in tops]
