"""Runs a chat template in jinja2's sandbox, with limits on its time and on what it builds.

A thread cannot be stopped from outside. So a template is compiled with calls to its `_Watch`: at each turn of a loop,
in each macro, and around each filter, call and operator that builds text.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from jaxllm.base.abandon import check_abandoned
from jaxllm.base.errors import InvalidArgument
from jaxllm.text.messages import NULL, Arguments

MAX_SECONDS = 5.0
MAX_CHARS = 2**24  # of any text that a template builds

_UNHINDERED_SECONDS = 0.05  # more than ordinary conversations take
_TURN_SECONDS = 0.001

CheckLength = Callable[[int], None]  # raises if a text of so many characters is too long


class _Watch:
    """One rendering. Those that run long sleep in turns, or they would take the interpreter from the engine."""

    slow: set["_Watch"] = set()  # noqa: RUF012

    def __init__(self, check_length: CheckLength | None) -> None:
        self.check_length = check_length
        self._began = time.monotonic()
        self._next_pause = self._began + _UNHINDERED_SECONDS

    def check(self, chars: int = 0) -> None:
        if chars > MAX_CHARS:
            raise _over_limit(f"built a text of more than {MAX_CHARS} characters")
        if (now := time.monotonic()) >= self._next_pause:
            check_abandoned()
            if now - self._began > MAX_SECONDS:
                raise _over_limit(f"did not finish in {MAX_SECONDS:g} s")
            self.slow.add(self)
            time.sleep(_TURN_SECONDS * len(self.slow))
            self._next_pause = time.monotonic() + _TURN_SECONDS

    def join(self, pieces: Iterable[str], is_output: bool = False) -> str:
        kept, chars = [], 0
        for piece in pieces:
            kept.append(piece)
            chars += len(piece)
            if is_output and self.check_length:
                self.check_length(chars)
            self.check(chars)
        return "".join(kept)


_watch: ContextVar[_Watch] = ContextVar("watch")


def _over_limit(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"the chat template {what} on these messages; send less, or give another with --chat-template", param="messages"
    )


def _size(value: Any) -> int:
    """In characters. An item of a list counts as several."""
    return len(value) if isinstance(value, str) else 16 * len(value) if isinstance(value, list | tuple) else 0


@jinja2.pass_context  # so that it is not run while compiling
def _watched(context: Any, value: Any) -> Any:
    _watch.get().check(_size(value))
    return value


class _AddWatches(NodeTransformer):
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(self._around(nodes.Const(None))).set_lineno(node.lineno))
        return self._around(node) if isinstance(node, nodes.Add | nodes.Concat | nodes.Mod | nodes.Filter) else node

    def _around(self, value: nodes.Expr) -> nodes.Node:
        return nodes.Filter(value, "_watched", [], [], None, None, lineno=value.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _watched(context, super().call(context, callee, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """These two can make a huge value in one go, so it is measured beforehand."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 2**16:
                raise OverflowError("a number is too large")
        elif isinstance(left, int) or isinstance(right, int):
            _watch.get().check(_size(right) * left if isinstance(left, int) else _size(left) * right)
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Joins what a macro or a block has written."""
        return _watch.get().join(pieces)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Holds no private name, through which a template could pose as another type to Python code."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _tojson(
    context: Any,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja2's own filter, this escapes no HTML and keeps the order of keys."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    value = None if value is NULL else value
    # Indents multiply the size, so that text is watched as it grows.
    return encoder.encode(value) if indent is None else _watch.get().join(encoder.iterencode(value), is_output=True)


@lru_cache(maxsize=16)
def compile_template(source: str, origin: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    sandbox.filters.update(tojson=_tojson, _watched=_watched)
    sandbox.tests["none"] = lambda value: value is None or value is NULL
    sandbox.tests["string"] = lambda value: isinstance(value, str | Arguments) and value is not NULL
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    # The class dict would lend a template the methods that the sandbox hides on its instances.
    sandbox.globals.update(dict=lambda *args, **kwargs: dict(*args, **kwargs), namespace=_Namespace)
    try:
        return sandbox.from_string(_AddWatches().visit(sandbox.parse(source)).set_environment(sandbox))  # type: ignore[arg-type]
    except jinja2.TemplateSyntaxError as error:
        raise InvalidArgument(
            f"the chat template in {origin} has an error on line {error.lineno} ({error.message}); "
            "give a correct one with --chat-template"
        ) from None
    except (RecursionError, SyntaxError):  # the second is Python's limit on nested blocks
        raise InvalidArgument(
            f"the chat template in {origin} is nested too deeply; give another with --chat-template"
        ) from None


def run_template(template: jinja2.Template, variables: Mapping[str, Any], check_length: CheckLength | None) -> str:
    """Raises a JaxllmError at a limit. A template is a program, and can raise anything else."""
    watch = _Watch(check_length)
    earlier = _watch.set(watch)
    try:
        return watch.join(template.generate(variables), is_output=True)
    finally:
        _watch.reset(earlier)
        watch.slow.discard(watch)
