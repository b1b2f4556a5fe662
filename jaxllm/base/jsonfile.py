"""Reads a model's small files, however an editor or a clone left them."""

import json
from pathlib import Path
from typing import Any

import webencodings

from jaxllm.base.errors import InvalidArgument


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"version https://git-lfs"):
        raise InvalidArgument(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return data


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 as Windows tools write it, less any byte-order mark, with newlines as \\n."""
    try:
        return webencodings.decode(read_bytes(path), "utf-8", errors)[0].replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InvalidArgument(
            f"{path} is not UTF-8 text (byte {error.start}: {error.reason}); save it as UTF-8 or download it again"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path} is not valid JSON ({error}); correct it or download it again") from None
    if not isinstance(value, dict):
        raise InvalidArgument(f"{path} must hold a JSON object, found a {type(value).__name__}")
    return value


class Settings:
    """A JSON object whose values are checked as they are read. A null counts as absent."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin  # the file, for messages

    @classmethod
    def read(cls, path: Path | None) -> "Settings":
        return cls(read_json(path), str(path)) if path else cls({}, "")

    def error(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{self.origin}: {problem}")

    def wrong(self, key: str, expected: str) -> InvalidArgument:
        if key not in self.values:
            return self.error(f"{key} is missing; set it to {expected}")
        return self.error(f"{key} must be {expected}, found {json.dumps(self.values[key]):.80}")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any, kind: type | tuple[type, ...], expected: str) -> Any:
        """With None for a default, the key is required."""
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise self.wrong(key, expected)
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default, str, "a string")
        if any("\ud800" <= letter <= "\udfff" for letter in value):
            raise self.wrong(key, "valid Unicode")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        expected = f"a whole number from {least} to {most}"
        value = self.get(key, default, (int, float), expected)
        if not least <= value <= most or value != int(value):
            raise self.wrong(key, expected)
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default, (int, float), "a positive number")
        if not 1e-18 <= value <= 1e18:  # so that the product of two fits a float32
            raise self.wrong(key, "a positive number from 1e-18 to 1e18")
        return float(value)

    def over(self, **defaults: Any) -> "Settings":
        """With values for the keys that the file leaves out. Its nulls stay."""
        return Settings(defaults | self.values, self.origin)

    def changed(self, **values: Any) -> "Settings":
        return Settings(self.values | values, self.origin)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}, dict, "an object"), f"{self.origin}, in {key}")
