"""The options of one request."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

from jaxllm.base.adapter_options import adapter_choice
from jaxllm.base.declare import boolean, check_fields, integer, option, real, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import json_copy, parse_object

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 4096
MAX_SALT_CHARS = 1024
MAX_GRAMMAR_BYTES = 2**20  # of a schema, a regex, a grammar, or all the choices
MAX_CHOICES = 20_000
STRUCTURES = ("json_schema", "regex", "choices", "grammar")

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Default(int):
    """Tells a `max_tokens` that was left out from one that was given, since chat's default differs."""


DEFAULT_MAX_TOKENS = _Default(128)


def _stops(name: str, value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple | set) or not all(isinstance(stop, str) and stop for stop in stops):
        raise refuse(name, "a non-empty string or a list of them", value)
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARS for stop in stops):
        raise refuse(name, f"at most {MAX_STOPS} strings of up to {MAX_STOP_CHARS} characters", value)
    return tuple(_unicode(name, stop) for stop in stops)


def _salt(name: str, value: Any) -> str:
    """The value is a secret, so the message leaves it out."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_SALT_CHARS or _SURROGATE.search(value):
        raise InvalidArgument(f"{name} must be a string of 1 to {MAX_SALT_CHARS} Unicode characters")
    return value


def _unicode(name: str, text: str) -> str:
    if _SURROGATE.search(text):
        raise refuse(name, "valid Unicode, with no lone surrogate", text)
    return text


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
    if not listed or len(ids := list(islice(value, MAX_STOP_TOKENS + 1))) > MAX_STOP_TOKENS:
        raise refuse(name, f"a list of at most {MAX_STOP_TOKENS} token ids", value)
    return tuple(integer(0)(f"each of {name}", token) for token in ids)


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASES:
        raise refuse(name, f"a mapping of at most {MAX_BIASES} token ids to numbers", value)
    biases = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key  # JSON keys are text
        biases[integer(0)(f"each key of {name}", token)] = real(-float("inf"), 1e9)(f"each value of {name}", bias)
    return biases


def _grammar(name: str, value: Any) -> str:
    if not isinstance(value, str) or len(value.encode(errors="replace")) > MAX_GRAMMAR_BYTES:
        raise refuse(name, f"a string of at most {MAX_GRAMMAR_BYTES} bytes", value)
    return _unicode(name, value)


def _schema(name: str, value: Any) -> dict[str, Any]:
    if hasattr(value, "model_json_schema"):  # a pydantic model
        value = value.model_json_schema()
    if isinstance(value, Mapping):
        return json_copy(dict(value), name, MAX_GRAMMAR_BYTES)
    if not isinstance(value, str):
        raise refuse(name, "a JSON Schema, as an object or as its text", value)
    return parse_object(_grammar(name, value), name)


def _choices(name: str, value: Any) -> tuple[str, ...]:
    listed = isinstance(value, list | tuple) and 0 < len(value) <= MAX_CHOICES
    if not listed or not all(isinstance(choice, str) and choice for choice in value):
        raise refuse(name, f"a list of 1 to {MAX_CHOICES} non-empty strings", value)
    _grammar(f"the text of {name}", "".join(value))
    return tuple(value)


def _max_tokens(name: str, value: Any) -> int | None:
    return value if isinstance(value, _Default | None) else integer(0)(name, value)  # a copy is a default too


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to choose tokens and when to stop. The filters apply in the order temperature, top_k, top_p, min_p."""

    max_tokens: int | None = option(
        DEFAULT_MAX_TOKENS,
        "Most tokens to generate. None, the default in chat, runs to the end.",
        _max_tokens,
        int,
        checks_none=True,
    )
    temperature: float = option(1.0, "Divides the logits; 0 is greedy.", real(0, 1e6), float)
    top_k: int = option(0, "Keep only this many of the likeliest tokens; 0 is off.", integer(0), int)
    top_p: float = option(1.0, "Keep the fewest likeliest tokens that hold this much probability.", real(0, 1), float)
    min_p: float = option(0.0, "Drop tokens less likely than this share of the likeliest.", real(0, 1), float)
    seed: int | None = option(None, "Makes sampling repeatable.", integer(-(2**63), 2**64 - 1), int)
    stop: str | Sequence[str] = option((), "Stop before this text, or any of these.", _stops, list)
    stop_token_ids: Sequence[int] = option((), "Stop at any of these tokens too.", _token_ids, tuple)
    ignore_eos: bool = option(False, "Do not stop at the model's end tokens.", boolean, bool)
    echo: bool = option(False, "Start the text with the prompt; with logprobs, score the prompt too.", boolean, bool)
    logprobs: int | None = option(
        None, "Give each token's log-probability and this many of the likeliest.", integer(0, MAX_LOGPROBS), int
    )
    repetition_penalty: float = option(
        1.0, "Shrinks the logit of each token in the prompt or the output; 1 is off.", real(1e-3, 1e6), float
    )
    presence_penalty: float = option(0.0, "Subtracted from each token already generated.", real(-100, 100), float)
    frequency_penalty: float = option(0.0, "Subtracted for each time a token was generated.", real(-100, 100), float)
    logit_bias: Mapping[int, float] | None = option(None, "Numbers to add to logits, by token id.", _biases, dict)
    priority: int = option(0, "Lower leaves the queue first.", integer(-(2**31)), int)
    cache_salt: str | None = option(None, "Share the prefix cache only with requests that have this salt.", _salt)
    min_tokens: int = option(0, "Draw no end token until the answer has this many.", integer(0), int)
    json_schema: Mapping[str, Any] | str | None = option(
        None, 'Answer in JSON that fits this schema; `{"type": "object"}` is any object.', _schema, dict
    )
    regex: str | None = option(None, "Answer with a text that this pattern matches in full.", _grammar)
    choices: Sequence[str] | None = option(None, "Answer with one of these texts.", _choices, list)
    grammar: str | None = option(None, "Answer with a text of this grammar, in Lark's notation or GBNF.", _grammar)
    adapter: str | None = option(None, "The name of the adapter to answer with.", adapter_choice)

    def __post_init__(self) -> None:
        check_fields(self)
        if len(given := [name for name in STRUCTURES if getattr(self, name) is not None]) > 1:
            raise InvalidArgument(f"{' and '.join(given)} exclude each other; give one of them", param=given[-1])

    def with_seed(self, seed: int) -> "Sampling":
        """Unlike `dataclasses.replace`, this does not check thousands of biases again."""
        twin = copy.copy(self)
        object.__setattr__(twin, "seed", seed % 2**64)
        return twin

    def for_choice(self, index: int) -> "Sampling":
        """Several prompts or choices with one seed get `seed + index`."""
        return self if self.seed is None or not index else self.with_seed(self.seed + index)

    @property
    def default_length(self) -> bool:
        """Whether `max_tokens` was left out."""
        return isinstance(self.max_tokens, _Default)


SAMPLING_NAMES = tuple(field.name for field in fields(Sampling))
