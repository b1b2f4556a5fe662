"""Declare an option once: its check, its flag and its row in the reference all come from the declaration."""

import contextlib
import dataclasses
import difflib
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from jaxllm.base.errors import InvalidArgument

Check = Callable[[str, Any], Any]  # (name, value) -> the value in its usual form, or InvalidArgument


def option(default: Any, help: str, check: Check, flag: type | None = str, checks_none: bool = False) -> Any:
    """A dataclass field. `flag` is the type of its command-line value: `dict` is JSON, and a `list`
    of strings or a `tuple` of integers is given by repeating the flag, as is a `Mapping` of NAME=VALUE.

    None stands for the default, unless `checks_none` leaves its meaning to the check.
    """
    metadata = {"help": help, "check": check, "flag": flag, "checks_none": checks_none}
    return dataclasses.field(default=default, metadata=metadata)


def check_fields(options: Any) -> None:
    """Check and normalise a frozen dataclass of options."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None and not field.metadata["checks_none"]:
            object.__setattr__(options, field.name, field.default)
        elif value is not field.default:
            object.__setattr__(options, field.name, check_field(field, value))


def check_field(field: dataclasses.Field, value: Any) -> Any:
    try:
        return field.metadata["check"](field.name, value)
    except InvalidArgument as error:
        error.param = field.name  # the message may be about a part of it, such as "each key of logit_bias"
        raise


def check_names(declared: Any, names: Iterable[str]) -> None:
    known = [field.name for field in dataclasses.fields(declared)]
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise InvalidArgument(f"unknown option {reprlib.repr(name)}; {hint}", param=name)


def refuse(name: str, expected: str, value: object) -> InvalidArgument:
    return InvalidArgument(f"{name} must be {expected}, got {reprlib.repr(value)}", param=name)


def integer(low: int, high: int = 2**31 - 1) -> Check:
    def check(name: str, value: Any) -> int:
        try:
            if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
                return number
        except TypeError:
            pass
        raise refuse(name, f"an integer from {low} to {high}", value)

    return check


def real(low: float, high: float) -> Check:
    def check(name: str, value: Any) -> float:
        value = _item(value)
        with contextlib.suppress(OverflowError):
            if isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= float(value) <= high:
                return float(value)
        raise refuse(name, f"a number from {low:g}" + (f" to {high:g}" if high < math.inf else " up"), value)

    return check


def one_of(*choices: object) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value := _item(value), str | bool) or value not in choices:
            raise refuse(name, " or ".join(map(repr, choices)), value)
        return value

    return check


boolean = one_of(True, False)


def _item(value: Any) -> Any:
    """The Python value of a NumPy, JAX or torch scalar."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
