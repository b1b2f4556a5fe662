"""Reads the JSON of a request. It is measured first, since a few megabytes can parse into hundreds."""

import json
import reprlib
from itertools import accumulate
from typing import Any

from jaxllm.base.errors import InvalidArgument

MAX_DEPTH = 64
MAX_VALUES = 1_200_000  # a prompt of a million token ids fits
MAX_OBJECTS = 250_000  # strings, lists and objects, which take several times the memory of a number

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class JsonReader:
    """The limits hold for all the texts that one reader parses, which are those of one request."""

    def __init__(self) -> None:
        self._values = self._objects = 0

    def object(self, text: str | bytes, name: str, param: str | None = None) -> dict[str, Any]:
        if not isinstance(value := self.parse(text, name, param), dict):
            raise InvalidArgument(f"{name} must be a JSON object, got {reprlib.repr(value)}", param=param)
        return value

    def parse(self, text: str | bytes, name: str, param: str | None = None) -> Any:
        try:
            if isinstance(text, bytes):  # as json.loads would
                text = text.decode(json.detect_encoding(text), "surrogatepass")
            return self.value(text, name, param)
        except InvalidArgument:
            raise
        except json.JSONDecodeError as error:
            problem = f"{error.msg} (character {error.pos + 1})"
            raise InvalidArgument(f"{name} is not valid JSON: {problem}", param=param) from None
        except ValueError as error:
            raise InvalidArgument(f"{name} is not valid JSON: {error}", param=param) from None

    def value(self, text: str, name: str, param: str | None = None) -> Any:
        """Raises InvalidArgument past a limit, and another ValueError for what is not JSON."""
        if excess := self._measure(text):
            raise InvalidArgument(f"{name} {excess}; send less at a time", param=param)
        return json.loads(text)

    def _measure(self, text: str) -> str | None:
        unescaped = text.encode(errors="surrogatepass").replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = unescaped.translate(None, _NOT_STRUCTURE)
        self._objects += marks.count(b'"') // 2
        if self._objects <= MAX_OBJECTS:
            marks = b"".join(marks.split(b'"')[::2])  # what lies outside strings
            opened = marks.count(b"[") + marks.count(b"{")
            self._objects += opened
            self._values += opened + marks.count(b",")
        if self._objects > MAX_OBJECTS:
            return f"has more than {MAX_OBJECTS} strings, lists and objects"
        if self._values > MAX_VALUES:
            return f"has more than {MAX_VALUES} values"
        brackets = marks.translate(None, b",")[: 2 * opened]
        if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} deep"
        return None


def parse_object(text: str | bytes, name: str, param: str | None = None) -> dict[str, Any]:
    return JsonReader().object(text, name, param)


def json_copy(value: Any, name: str, max_bytes: int | None = None) -> Any:
    """A copy in JSON's types. A template comes with the model, and must not reach the methods of a caller's objects."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{name} must hold only strings, numbers, lists and dicts ({error})", param=name
        ) from None
    if max_bytes and (size := len(text.encode(errors="surrogatepass"))) > max_bytes:
        raise InvalidArgument(f"{name} has {size} bytes as JSON; the limit is {max_bytes}", param=name)
    return JsonReader().value(text, name, name)
