"""Checks a user's architecture: its class, its config, its declarations and its block, each as soon as there is one."""

import hashlib
import inspect
import re
import reprlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
from flax import nnx

from jaxllm.base.errors import InvalidArgument
from jaxllm.models.config import ModelConfig, UserCode
from jaxllm.models.decoder import Attend, Decoder
from jaxllm.models.layers import Vocabulary, Weight
from jaxllm.models.shard import Shard

_ROLES = ("qkv", "out", "up", "down", "projection", "vocab", None)
_METHODS = ("read_config", "__init__", "enter", "block", "leave", "head", "axis_sizes")


def accept(architecture: Any) -> UserCode:
    if not (isinstance(architecture, type) and issubclass(architecture, Decoder)):
        raise InvalidArgument(
            f"register takes a subclass of jaxllm.layers.Decoder, got {reprlib.repr(architecture)}",
            param="architecture",
        )
    if problems := "; ".join(_class_problems(architecture)):
        raise InvalidArgument(f"cannot register {architecture.__name__}: {problems}", param="architecture")
    names = {"__module__": architecture.__module__, "__qualname__": architecture.__qualname__}
    checked = type(architecture)(architecture.__name__, (_Checked, architecture), names)  # type: ignore[misc]
    return UserCode(checked, _checksum(architecture))


def check_config(code: UserCode, config: Any) -> None:
    name = code.decoder.__name__
    if not isinstance(config, ModelConfig):
        raise InvalidArgument(f"{name}.read_config must return a ModelConfig, got {reprlib.repr(config)}")
    for key, value in vars(config).items():
        try:
            hash(value)
        except TypeError:
            raise InvalidArgument(
                f"{name}.read_config gives {key} as {reprlib.repr(value)}, which cannot be hashed; use a tuple"
            ) from None
    for key in ("windows", "layer_ropes"):
        if (count := len(getattr(config, key))) not in (0, config.num_hidden_layers):
            raise InvalidArgument(
                f"{name}.read_config gives {count} {key} for {config.num_hidden_layers} layers; give one for each"
            )


class _Checked:
    """Goes before the user's class among the bases of the one that runs."""

    def __init__(self: Any, config: ModelConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        if problem := next(_model_problems(self, config), None):
            raise InvalidArgument(f"{type(self).__name__}.__init__ {problem}")

    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array:
        """A second call of `attend` would overwrite the layer's KV cache, and give wrong numbers with no error."""
        name, calls = type(self).__name__, 0

        def counted(q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
            nonlocal calls
            calls += 1
            if any(part.ndim != 3 for part in (q, k, v)):
                raise InvalidArgument(
                    f"{name}.block must give attend [tokens, heads, head_dim], got {q.shape}, {k.shape} and {v.shape}; "
                    "use self.split_heads"
                )
            return attend(q, k, v, sinks)

        y = super().block(x, counted, shard)  # type: ignore[misc]
        if calls != 1:
            raise InvalidArgument(f"{name}.block must call attend once, but called it {calls} times")
        if (found := getattr(y, "shape", type(y).__name__)) != x.shape:
            raise InvalidArgument(f"{name}.block must return an array of its input's shape {x.shape}, got {found}")
        return y.astype(x.dtype)


def _class_problems(architecture: type[Decoder]) -> Iterator[str]:
    model_type = getattr(architecture, "model_type", None)
    if not isinstance(model_type, str) or not re.fullmatch(r"\S+", model_type):
        yield f'set model_type = "..." to that of config.json (found {model_type!r})'
    if not isinstance(getattr(architecture, "prefix", None), str):
        yield 'set prefix to the start of its tensors\' names, such as "model.", or to ""'
    for key in ("ignored", "renamed", "default_eos_token_ids"):
        if not isinstance(value := getattr(architecture, key), tuple | list):
            yield f"{key} must be a tuple, such as ({value!r},)"
    for name in _METHODS:
        ours, theirs = getattr(Decoder, name), getattr(architecture, name)
        arguments = list(inspect.signature(ours).parameters)
        if getattr(theirs, "__isabstractmethod__", False):
            yield f"define {name}({', '.join(['cls'] * inspect.ismethod(ours) + arguments)})"
        elif inspect.ismethod(ours) and inspect.isfunction(inspect.getattr_static(architecture, name)):
            yield f"{name} must be a @classmethod"
        elif not _takes(theirs, arguments):
            yield f"{name} must take ({', '.join(arguments)})"


def _takes(method: Any, arguments: list[str]) -> bool:
    try:
        return bool(inspect.signature(method).bind(*arguments))
    except TypeError:
        return False


def _model_problems(model: Decoder, config: ModelConfig) -> Iterator[str]:
    if getattr(model, "config", None) != config:
        yield "must set self.config to its argument; make any change in read_config"
    if not isinstance(getattr(model, "vocabulary", None), Vocabulary):
        yield "must set self.vocabulary to a Vocabulary"
    for keys, value in nnx.to_flat_state(nnx.state(model)):
        if not isinstance(value, Weight):
            yield (
                f"holds an array as {'.'.join(map(str, keys))}; declare weights with the layers of jaxllm.layers, "
                "and make constants in the method that uses them"
            )
    sizes, declarations = model.axis_sizes(), model.declarations()
    for path, declaration in declarations.items():
        for axis in (*declaration.rows, *filter(None, [declaration.columns])):
            if axis not in sizes:
                yield f"gives {path} the axis {axis!r}; use one of {', '.join(sizes)}, or add it in axis_sizes"
        if declaration.role not in _ROLES:
            yield f"gives {path} the role {declaration.role!r}; use qkv, out, up, down, projection or None"
    if not any(each.columns and each.place == "layers" for each in declarations.values()):
        yield "declares no Linear for its layers; keep each as an attribute of self"


def _checksum(architecture: type) -> str:
    """Of the modules that define it and its bases. Of a script, whose copies may well differ, only the class counts."""
    digest = hashlib.sha256()
    for base in architecture.__mro__:
        if issubclass(base, Decoder) and not base.__module__.startswith("jaxllm."):
            digest.update(base.__name__.encode())
            with suppress(OSError, TypeError, KeyError, SyntaxError):  # it has no source, as in a notebook
                whole: Any = base if base.__module__ == "__main__" else sys.modules[base.__module__]
                digest.update(inspect.getsource(whole).strip().encode())
    return digest.hexdigest()[:12]
