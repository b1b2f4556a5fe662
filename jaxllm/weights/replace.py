"""New values for some or all of a loaded model's tensors, read by the loader as if they were in its files."""

import difflib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxllm.base.arrays import FLOAT16_LIMIT, to_host
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.exhaustion import naming_exhaustion
from jaxllm.kernels.formats import FLOAT16, Format
from jaxllm.weights.declared import declared_tensors
from jaxllm.weights.load import Loader
from jaxllm.weights.params import Params
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import Tensors


class WeightsLost(Unavailable):
    """The old arrays have left the devices, and the new ones could not be put there."""


@dataclass(frozen=True)
class _Pieces:
    """A layer's experts, given as a matrix for each expert and projection."""

    arrays: list[Any]


class _ReplacedTensors(Tensors):
    """Keeps this process's slices of the arrays, since a later update may rebuild the same stack."""

    def __init__(self, base: Tensors, arrays: dict[str, Any], formats: Mapping[str, Format]) -> None:
        self.model, self.declared, self._arrays, self._formats = base.model, base.declared, dict(arrays), formats
        self._base: Tensors = base._base if isinstance(base, _ReplacedTensors) else base
        self._kept: dict[Slice, np.ndarray] = dict(base._kept) if isinstance(base, _ReplacedTensors) else {}

    def format(self, name: str) -> Format:
        return self._base.format(name)

    def fetch(self, slices: Sequence[Slice]) -> None:
        for name in sorted(self._arrays):  # every process gathers every array, one at a time and in one order
            tensor = self.declared[name]
            given = self._arrays.pop(name)
            apart = isinstance(given, _Pieces)
            parts = [to_host(array, tensor.saved_name) for array in (given.arrays if apart else [given])]
            values = np.concatenate(parts) if apart else parts[0]
            if values.dtype.kind in "iu" or not np.isfinite(values).all():
                found = values.dtype.name if values.dtype.kind in "iu" else "NaN or infinity"
                raise InvalidArgument(
                    f"{tensor.saved_name} must hold finite floats, found {found}; no weight was changed"
                )
            if (format := self._formats[name]) == FLOAT16 and (peak := float(np.abs(values).max())) >= FLOAT16_LIMIT:
                raise InvalidArgument(
                    f"{tensor.saved_name} reaches {peak:g}, which this model's float16 cannot hold; "
                    "load it with dtype='float32'. No weight was changed"
                )
            values, dtype = tensor.flattened(values), np.dtype(np.float32) if values.itemsize > 4 else values.dtype
            for part in (part for part in slices if part.name == name):
                index = tuple(slice(r.start, r.stop) for r in (part.rows, part.columns) if r is not None)
                self._kept[part] = values[index].astype(dtype if format.quantized else format.dtype)
        if rest := [part for part in slices if part not in self._kept]:
            self._base.fetch(rest)

    def read(self, part: Slice, format: Format) -> np.ndarray:
        return format.encode(self._kept[part]) if part in self._kept else self._base.read(part, format)


def replace_weights(loader: Loader, params: Params, given: Mapping[str, Any]) -> Loader:
    """Put arrays of the same shapes, formats and shardings into `params`. Returns the loader for the next call."""
    arrays, model = _match(loader.tensors, given), loader.tensors.model
    layers = range(model.config.num_hidden_layers)
    held = {  # the parameter that each tensor is in, and its format there
        tensor.name.format(layer): (path, stack.format)
        for path, stacks in loader.formats.items()
        for stack in stacks
        for tensor in stack.declaration.tensors
        for layer in stack.declaration.among(layers)
    }
    arrays = {name: array for name, array in arrays.items() if name in held}
    loader = replace(loader, tensors=_ReplacedTensors(loader.tensors, arrays, {name: held[name][1] for name in arrays}))
    _swap(loader, params, {held[name][0] for name in arrays})
    return loader


def _swap(loader: Loader, params: Params, paths: set[str]) -> None:
    """The old arrays leave the devices once all the new ones have been read, and before any arrives.

    So the new ones have room, unless the caller holds the old ones too, and then those can be put back.
    """
    old = {path: jax.tree.map(weakref.ref, params[path]) for path in paths}

    def let_go() -> None:
        for path in paths:
            params[path] = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params[path]
            )

    ways = ["delete the params of an earlier differentiable(), and other arrays", "lower kv_cache_tokens"]
    try:
        with naming_exhaustion("replacing weights", loader.mesh.devices.flat[0].platform, ways):
            params.update(loader.load(paths, let_go))
    except BaseException as error:
        if any(held() is None for held in jax.tree.leaves(old)):
            raise WeightsLost(f"the old weights are gone, so load the model again: {error}") from error
        params.update(jax.tree.map(lambda held: held(), old))
        raise


def _match(tensors: Tensors, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays by the names that the model declares, with their shapes checked."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(name, str) for name in given):
        raise refuse("tensors", "a mapping from Hugging Face names to arrays, such as a state_dict()", given)
    model, declared, arrays = tensors.model, tensors.declared, dict[str, Any]()
    stacks = {name: tensor for name, tensor in declared_tensors(model).items() if tensor.pieces}
    shapes = {name: tensor.saved_shape for name, tensor in declared.items()}
    shapes |= {piece: shape for tensor in stacks.values() for piece, shape in tensor.saved_shapes.items()}
    for key, array in given.items():
        if (name := model.declared_name(key)) is None:
            continue
        if name == model.vocabulary.head_name and name not in declared:
            name = model.vocabulary.embedding_name
        if name not in shapes:
            close = difflib.get_close_matches(name, declared, n=1, cutoff=0)[0]
            raise InvalidArgument(f"the model has no tensor {key}; the nearest is {declared[close].saved_name}")
        shape = array.shape if hasattr(array, "shape") else to_host(array, key).shape
        if tuple(shape) != (wanted := shapes[name]):
            hint = "transpose it" if tuple(shape) == wanted[::-1] else "check that it belongs to this model"
            raise InvalidArgument(f"{key} has the shape {list(shape)}, but the model needs {list(wanted)}; {hint}")
        if name in arrays and not np.array_equal(to_host(arrays[name], key), to_host(array, key)):
            raise InvalidArgument(
                f"{key} differs from another entry for {name}, which is the same tensor in this model (a tied head "
                "is its embedding); give one of them"
            )
        arrays[name] = array
    for name, tensor in stacks.items():
        if not arrays.keys().isdisjoint(tensor.pieces):
            if missing := [piece for piece in tensor.pieces if piece not in arrays]:
                raise InvalidArgument(f"a layer's experts are replaced together, and {missing[0]} is missing; add it")
            arrays[name] = _Pieces([arrays.pop(piece) for piece in tensor.pieces])
    return arrays
