"""`--config FILE`: a file's settings become the defaults of a command's declared flags."""

import difflib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from jaxllm.base.declare import check_field
from jaxllm.base.errors import InvalidArgument
from jaxllm.cli.config_file import Pairs, read_settings, unseen
from jaxllm.cli.flags import Flag

_EXPECTED = {
    bool: "true or false",
    int: "a whole number, in digits",
    float: "a number, with no unit",
    str: "text; put it in quotes",
    list: "text, or a list of texts",
    tuple: "a list of whole numbers",
    dict: "a mapping with no repeated key",
    Mapping: "a mapping from names to texts",
}


def _load(context: click.Context, _: click.Parameter, paths: tuple[str, ...]) -> None:
    flags = [flag for flag in context.command.params if isinstance(flag, Flag)]
    context.default_map = {}
    for path in paths:
        settings = read_settings(Path(path).expanduser())
        try:
            context.default_map |= _defaults(settings, flags)
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None


config_flag = click.option(
    "--config",
    metavar="FILE",
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A YAML, JSON or TOML file of these flags. The command line overrides it, as does a later file. Repeatable.",
)


def _defaults(settings: Pairs, flags: list[Flag]) -> dict[str, Any]:
    spelled = {word.removeprefix("--"): flag for flag in flags for word in (*flag.opts, *flag.secondary_opts)}
    defaults: dict[str, Any] = {}
    for key, value in settings:
        word = key.replace("_", "-").removeprefix("--")
        if not (flag := spelled.get(word)):
            raise _unknown(key, list(spelled))
        if flag.field.name in defaults:
            raise InvalidArgument(f"{key} is set twice; keep one")
        if value is not None:
            value = _default(flag, key, value)
            value = not value if f"--{word}" in flag.secondary_opts else value
        defaults[flag.field.name] = value
    return defaults


def _unknown(key: str, known: list[str]) -> InvalidArgument:
    """A line that lacks its separator is all key, with the value in it. So only the first word is shown."""
    name = re.split(r"[^\w-]", key.strip())[0][:40]
    close = difflib.get_close_matches(name.lower().replace("_", "-"), known, n=1)
    hint = f"did you mean {close[0]}?" if close else "the keys are the flags that --help lists, with no sections"
    return InvalidArgument(f"unknown key {name if name == key else name + '...'!r}; {hint}")


def _default(flag: Flag, key: str, value: Any) -> Any:
    """What the command line would have for this setting. It is checked now, so that an error names the file."""
    if value == "":
        raise InvalidArgument(f"{key} has no value; give one, or leave the key out")
    kind = flag.field.metadata["flag"]
    wrong = InvalidArgument(f"{key} must be {_EXPECTED.get(kind, 'as on the command line')}")
    try:
        words = _words(kind, value)
        parsed = tuple(map(flag.type, words)) if flag.multiple else flag.type(words)
    except (ValueError, TypeError, click.BadParameter):
        raise wrong from None
    try:
        checked = check_field(flag.field, parsed)
    except InvalidArgument as error:
        problem = str(error).partition(", got ")[0].replace(flag.field.name, key, 1)
        raise InvalidArgument(problem + unseen("".join(words))) from None
    if isinstance(checked, str) and not isinstance(value, str):  # a list, or a number whose spelling is lost
        raise wrong
    return parsed if kind is bool else words


def _words(kind: type, value: Any) -> Any:
    if kind is Mapping:
        if isinstance(value, Pairs) and all(isinstance(text, str) for _, text in value):
            value = [f"{name}={text}" for name, text in value]
        return _words(list, value)
    if isinstance(value, Pairs):
        if kind is not dict or len(dict(value)) < len(value):
            raise TypeError
        return json.dumps(dict(value))
    items = value if isinstance(value, list) else [value]
    if not all(type(item) in (str, int) or type(item) is kind for item in items):
        raise TypeError
    if kind in (list, tuple):
        return [str(item) for item in items]
    if isinstance(value, list) and kind is not str:
        raise TypeError
    return ",".join(map(str, items))
