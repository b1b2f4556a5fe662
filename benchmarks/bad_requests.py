"""Oversized and wrongly typed values for every field of every request, made from the schemas. All must be refused."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from jaxllm import InvalidArgument, Sampling
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import INFERENCE
from jaxllm.serve.batch.native import JobBody
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody

MESSAGE = {"role": "user", "content": "a"}
BODIES = {
    "/v1/completions": (CompletionBody, {"prompt": "a", "max_tokens": 1}),
    "/v1/chat/completions": (ChatBody, {"messages": [MESSAGE], "max_tokens": 1}),
    "batch": (JobBody, {"prompt": "a", "max_tokens": 1}),
}
OF_TYPE = {"string": "x", "integer": 7, "number": 0.5, "boolean": True, "array": [[{}, 0.5]], "object": {"x": "y"}}
PROMPTS = ("prompt", "token_ids", "messages", "text")  # a request has one of these
# Spellings that clients use, which the schemas leave out.
ACCEPTED = {("/v1/completions", "logprobs", "boolean")}
ACCEPTED |= {("batch", "choices", "object"), *(("batch", "choices[]", kind) for kind in ("integer", "number", "huge"))}


@dataclass(frozen=True)
class Case:
    target: str  # a route, "batch", or an RPC
    field: str
    fault: str
    data: bytes

    def __str__(self):
        return f"{self.target} {self.field}: {self.fault}"


def json_cases(target, rng) -> Iterator[Case]:
    kind, valid = BODIES[target]
    schema = kind.model_json_schema()
    for name, field in schema["properties"].items():
        others = {key: value for key, value in valid.items() if not (key in PROMPTS and name in PROMPTS)}
        for path, fault, text in _bad_json(field, schema.get("$defs", {}), name, rng):
            if (target, path, fault) not in ACCEPTED:
                yield Case(target, path, fault, _with(others, name, text).encode())


def _with(values, name, text):
    return json.dumps({key: value for key, value in values.items() if key != name} | {name: 0})[:-2] + text + "}"


def _branches(schema, definitions):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return [one for part in schema["anyOf"] for one in _branches(part, definitions)] if "anyOf" in schema else [schema]


def _bad_json(schema, definitions, path, rng):
    """The path of a field, what is wrong, and JSON text for the whole of `schema`."""
    branches = _branches(schema, definitions)
    types = {branch.get("type") for branch in branches}
    types |= {"integer"} if "number" in types else set()
    if None not in types:
        yield from ((path, name, json.dumps(value)) for name, value in OF_TYPE.items() if name not in types)
    for branch in branches:
        yield from ((path, *fault) for fault in _oversized(branch, definitions, rng, top="." not in path))
        if items := branch.get("items"):
            siblings = {"anyOf": [other["items"] for other in branches if other.get("items")]}
            inner = _bad_json(siblings, definitions, f"{path}[]", rng) if items is siblings["anyOf"][0] else ()
            yield from ((where, fault, f"[{text}]") for where, fault, text in inner)
        for name, field in branch.get("properties", {}).items():
            inner = _bad_json(field, definitions, f"{path}.{name}", rng)
            yield from ((where, fault, _with(_valid(branch, definitions), name, text)) for where, fault, text in inner)


def _valid(schema, definitions):
    branch = _branches(schema, definitions)[0]
    if branch["type"] == "array":
        return [_valid(branch["items"], definitions)]
    return MESSAGE if "role" in branch.get("properties", ()) else OF_TYPE[branch["type"]]


def _oversized(schema, definitions, rng, top):
    kind, depth = schema.get("type"), rng.randint(100, 5000)
    if kind == "string":
        yield "long", json.dumps(long_text(rng), ensure_ascii=False)
    if kind in ("integer", "number"):
        yield from (("huge", sign + "9" * rng.randint(20, 4000)) for sign in ("", "-"))
    if kind == "number":
        yield from ((name, name) for name in ("NaN", "Infinity", "1e999"))
    if kind == "array":
        item = json.dumps(_valid(schema["items"], definitions), separators=(",", ":")) + ","
        for size in (rng.randint(2**19, 2**20), rng.randint(2**22, 2**23 - 999)):
            count = max(size // len(item), schema.get("maxItems", 0) + 1)
            yield f"{count} items", f"[{(item * count)[:-1]}]"
        yield "one long text among numbers", json.dumps([1] * 8000 + ["a" * 50_000])
    if kind in ("object", None):
        yield "many keys", json.dumps(dict.fromkeys(range(rng.randint(260_000, 500_000)), 0))
        yield "many empty lists", '{"a":[' + "[]," * rng.randint(10**6, 2 * 10**6) + "0]}"
    if kind == "object" and top and "properties" not in schema:
        yield "a long value", json.dumps({"a": long_text(rng)}, ensure_ascii=False)
    if kind in ("array", "object", None):
        yield "deep", '{"a":[' * depth + "]}" * depth if kind == "object" else "[" * depth + "]" * depth


def long_text(rng):
    unit = rng.choice(["a", " ", "word, ", "语言", "é"])
    return unit * (rng.randint(2**22 + 2**18, 2**23 - 2**12) // len(unit.encode()))


def grpc_cases(width, rng) -> Iterator[Case]:
    """`width` is that of the model's hidden states."""
    x = {"dtype": "float32", "shape": [1, width], "data": bytes(4 * width)}
    valid = {
        "Generate": {"prompt": "a", "sampling": {"max_tokens": 1}},
        "Score": {"prompt": "a"},
        "Forward": {"x": x, "layers": {"stop": 1}},
        "Backward": {"x": x, "grad": x, "layers": {"stop": 1}},
    }
    valid |= {"GenerateStream": valid["Generate"], "Session": {"forward": valid["Forward"]}}
    for method in INFERENCE.methods:
        request = getattr(pb, method.input_type.name)(**valid.get(method.name, {}))
        yield from (Case(method.name, *case) for case in _bad_message(request, rng))


def _bad_message(message, rng):
    """The path of a field, what is wrong, and the bytes of the whole message."""
    yield "(unknown)", "a field of a later version", message.SerializeToString() + _sized(999, b"a")
    for field in message.DESCRIPTOR.fields:
        others = type(message)()
        others.CopyFrom(message)
        for name in {field.name, *(PROMPTS if field.name in PROMPTS else ())} & {*message.DESCRIPTOR.fields_by_name}:
            others.ClearField(name)
        start = others.SerializeToString()
        yield field.name, "another wire type", start + _varint(field.number << 3 | 5) + bytes(4)
        yield from ((field.name, fault, start + data) for fault, data in _bad_field(message, field, rng))
        if field.message_type and not field.message_type.GetOptions().map_entry:
            part = pb.Message(**MESSAGE) if field.is_repeated else getattr(message, field.name)
            for path, fault, data in _bad_message(part, rng):
                yield f"{field.name}.{path}", fault, start + _sized(field.number, data)


def _bad_field(message, field, rng):
    number, alone = field.number, type(message)
    if field.type == field.TYPE_STRING:
        yield "long", _sized(number, long_text(rng).encode())
        yield "not UTF-8", _sized(number, b"\xff")
    if field.name.endswith("_json"):
        for fault, text in _oversized({"type": "object"}, {}, rng, top=alone is not pb.Message):
            yield fault, _sized(number, text.encode())
    if field.type == field.TYPE_BYTES:
        yield "long", _sized(number, bytes(rng.randint(2**22, 2**23)))
    if field.is_repeated and field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
        for count in (rng.randint(21_000, 30_000), rng.randint(10**6, 4 * 10**6)):
            if field.message_type and field.message_type.GetOptions().map_entry and count < 10**6:
                of_arrays = field.message_type.fields_by_name["value"].message_type
                entries = {str(key): {} for key in range(count)} if of_arrays else dict.fromkeys(range(count), 0)
                yield f"{count} keys", alone(**{field.name: entries}).SerializeToString()
            else:
                yield f"{count} empty entries", _sized(number, b"") * count
    elif field.is_repeated:
        yield "many", _sized(number, b"\5" * rng.randint(2**21, 2**23 - 999))
        yield "a huge one", alone(**{field.name: [2**31 - 1]}).SerializeToString()
    elif field.type in (field.TYPE_INT32, field.TYPE_INT64, field.TYPE_DOUBLE):
        for value in (math.nan, math.inf, -1e300) if field.type == field.TYPE_DOUBLE else (-(2**31), 2**31 - 1):
            if not ((alone is pb.Sampling or field.name == "priority") and _in_range(field.name, value)):
                yield repr(value), alone(**{field.name: value}).SerializeToString()


def _in_range(name, value):
    try:
        return bool(Sampling(**{name: value}))
    except InvalidArgument:
        return False


def _sized(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def grpc_status(channel, case):
    """Send it as it is. A session reports a refusal in its reply."""
    try:
        replies = list(channel.stream_stream(f"/{INFERENCE.full_name}/{case.target}")(iter([case.data]), timeout=120))
    except grpc.RpcError as error:
        return error.code()
    number = pb.SessionResponse.FromString(replies[0]).error_code if case.target == "Session" else 0
    return next(status for status in grpc.StatusCode if status.value[0] == number)
