"""Measures a gRPC request before it is parsed, since a megabyte of empty entries parses into twenty."""

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import MAX_VALUES

MAX_FIELDS = 100_000  # each entry of a list of strings or messages is one

_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}  # wire types
_CONTINUED = bytes(range(128, 256))  # every byte of a varint but its last
_MAX_STRING_BYTES = 2**23


def check_request(data: bytes, descriptor: Descriptor, most: int = MAX_FIELDS) -> None:
    """Also refuses a field that this server does not know, which protobuf would skip. May raise DecodeError."""
    fields = numbers = 0
    pending = [(memoryview(data), descriptor)]
    while pending:
        (view, message), at = pending.pop(), 0
        while at < len(view):
            if (fields := fields + 1) > most:
                raise InvalidArgument(f"the request has more than {most} entries; send less at a time")
            tag, at = _varint(view, at)
            field, kind = message.fields_by_number.get(tag >> 3) if tag < 2**32 else None, tag & 7
            if field is None or kind not in _wire_types(field):
                raise InvalidArgument(
                    f"the request is not a valid {descriptor.full_name}: {message.name} has no field {tag >> 3} of "
                    "that type here; upgrade the server, or leave the field out"
                )
            if kind != _SIZED:
                at = at + _FIXED[kind] if kind in _FIXED else _varint(view, at)[1]
                continue
            size, start = _varint(view, at)
            value, at = view[start : start + size], start + size
            if field.message_type:
                pending.append((value, field.message_type))
            elif field.type != field.TYPE_BYTES:
                if field.type != field.TYPE_STRING:
                    numbers += len(bytes(value[:_MAX_STRING_BYTES]).translate(None, _CONTINUED))
                if numbers > MAX_VALUES or size > _MAX_STRING_BYTES:
                    problem = f"{field.name} has more than {MAX_VALUES} values or {_MAX_STRING_BYTES} bytes"
                    raise InvalidArgument(f"{problem}; send less at a time", param=field.name)


def _wire_types(field: FieldDescriptor) -> tuple[int, ...]:
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES, field.TYPE_MESSAGE):
        return (_SIZED,)
    own = {field.TYPE_DOUBLE: 1, field.TYPE_FLOAT: 5}.get(field.type, _VARINT)
    return (own, _SIZED) if field.is_repeated else (own,)


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(view[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError("a number is cut short")
