"""Command-line flags made from declared options."""

import dataclasses
import json
from collections.abc import Callable, Collection
from typing import Any

import click

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options


def flags(declared: Any, skip: Collection[str] = ()) -> Callable[[Any], Any]:
    """Give a command one flag for each field of a dataclass of options."""

    def decorate(command: Any) -> Any:
        for field in reversed(dataclasses.fields(declared)):
            if field.name not in skip:
                command = _flag(field)(command)
        return command

    return decorate


def given(declared: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The flags of `declared` that the user set."""
    names = [field.name for field in dataclasses.fields(declared)]
    return {name: values[name] for name in names if values.get(name) not in (None, ())}


def model_options(values: dict[str, Any], positional: str | None = None) -> Options:
    """Options from the flags, for a command that may also take the model as its first argument."""
    chosen = given(Options, values)
    if positional is not None and chosen.setdefault("model", positional) != positional:
        raise InvalidArgument(f"two models were given, {positional!r} and --model {chosen['model']!r}; give one")
    return Options(**chosen)


def _flag(field: dataclasses.Field) -> Callable[[Any], Any]:
    name, kind, text = field.name.replace("_", "-"), field.metadata["flag"], field.metadata["help"]
    if field.default not in (None, ()):
        text += f"  [default: {field.default}]"
    if kind is bool:
        return click.option(f"--{name}/--no-{name}", default=None, help=text)
    if kind in (list, tuple):
        return click.option(f"--{name}", type=str if kind is list else int, multiple=True, help=f"{text} Repeatable.")
    if kind is dict:
        return click.option(f"--{name}", type=_json, metavar="JSON", help=text)
    return click.option(f"--{name}", type=kind, help=text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f'it is not JSON ({error}); for a file, give "$(cat FILE)"') from None
