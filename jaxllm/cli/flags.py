"""Command-line flags made from declared options."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from jaxllm.base.adapter_options import picks_by_name
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.engine.sampling import Sampling
from jaxllm.models.importing import Imports, import_architectures


class Flag(click.Option):
    """Knows its declaration."""

    def __init__(self, *arguments: Any, field: dataclasses.Field, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.field = field


def flags(declared: Any, skip: Collection[str] = ()) -> Callable[[Any], Any]:
    """Give a command one flag for each field of a dataclass of options. A model's come with `--import`."""

    def decorate(command: Any) -> Any:
        if declared is Options:
            (field,) = dataclasses.fields(Imports)
            command = _flag(field, expose_value=False, callback=lambda _, __, names: import_architectures(names))(
                command
            )
        for field in reversed(dataclasses.fields(declared)):
            if field.name not in skip:
                command = _flag(field)(command)
        return command

    return decorate


def given(declared: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The flags of `declared` that the user set."""
    names = [field.name for field in dataclasses.fields(declared)]
    return {name: values[name] for name in names if values.get(name) not in (None, ())}


def take_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """The flags of `Sampling` that are set. It takes --adapter if that names a server's, or one of --adapters."""
    picked = values.pop("adapter") if values.get("server") or picks_by_name(values) else None
    return given(Sampling, values | {"adapter": picked})


def model_options(values: dict[str, Any], positional: str | None = None) -> Options:
    """Options from the flags, for a command that may also take the model as its first argument."""
    chosen, context = given(Options, values), click.get_current_context(silent=True)
    if positional is not None and context and context.get_parameter_source("model") is ParameterSource.DEFAULT_MAP:
        chosen.pop("model", None)  # the command line overrides a config file
    if positional is not None and chosen.setdefault("model", positional) != positional:
        raise InvalidArgument(f"two models were given, {positional!r} and --model {chosen['model']!r}; give one")
    return Options(**chosen)


def _flag(field: dataclasses.Field, **settings: Any) -> Callable[[Any], Any]:
    name, kind, text = field.name.rstrip("_").replace("_", "-"), field.metadata["flag"], field.metadata["help"]
    option = partial(click.option, field.name, cls=Flag, field=field, **settings)
    if field.default not in (None, ()):
        text += f"  [default: {field.default}]"
    if kind is bool:
        return option(f"--{name}/--no-{name}", default=None, help=text)
    if kind in (list, tuple, Mapping):
        return option(f"--{name}", type=int if kind is tuple else str, multiple=True, help=f"{text} Repeatable.")
    if kind is dict:
        return option(f"--{name}", type=_json, metavar="JSON", help=text)
    return option(f"--{name}", type=kind, help=text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f'it is not JSON ({error}); for a file, give "$(cat FILE)"') from None
