"""New values for some or all of a loaded model's tensors, read by the loader as if they were in its files."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.base.arrays import to_host
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import Quantized
from jaxllm.kernels.interface import Matrix
from jaxllm.weights.layout import Params
from jaxllm.weights.load import Loader
from jaxllm.weights.source import Slice, Source, TensorInfo
from jaxllm.weights.tensors import HEAD


class _Replaced:
    """A Source. It keeps this process's slices of the arrays, since a later update may rebuild the same stack."""

    def __init__(self, base: Source, arrays: dict[str, Any]) -> None:
        self.name, self.quantize = base.name, base.quantize
        self._arrays = arrays
        self._base: Source = base._base if isinstance(base, _Replaced) else base
        self._kept: dict[Slice, np.ndarray] = dict(base._kept) if isinstance(base, _Replaced) else {}

    def file(self, name: str) -> Path | None:
        return self._base.file(name)

    def names(self) -> Collection[str]:
        return self._base.names()

    def info(self, name: str) -> TensorInfo:
        return self._base.info(name)

    def fetch(self, slices: Sequence[Slice]) -> None:
        for name in sorted(self._arrays):  # every process gathers every array, one at a time and in one order
            values = to_host(self._arrays.pop(name), name)
            if values.dtype.kind in "iu" or not np.isfinite(values).all():
                found = values.dtype.name if values.dtype.kind in "iu" else "NaN or infinity"
                raise InvalidArgument(f"{name} must hold finite floats, found {found}; no weight was changed")
            for part in (part for part in slices if part.name == name):
                index = tuple(slice(r.start, r.stop) for r in (part.rows, part.columns) if r is not None)
                self._kept[part] = values[index].astype(np.float32 if values.itemsize > 4 else values.dtype)
        if rest := [part for part in slices if part not in self._kept]:
            self._base.fetch(rest)

    def read(self, part: Slice) -> np.ndarray | Quantized:
        return self._kept[part] if part in self._kept else self._base.read(part)


def replace_weights(loader: Loader, params: Params, tensors: Mapping[str, Any]) -> tuple[Loader, Params]:
    """Params of the same shapes, formats and shardings, and the loader to give to the next call."""
    arrays = _match(loader, tensors)
    loader = replace(loader, source=_Replaced(loader.source, {loader.tensors[n].name: x for n, x in arrays.items()}))
    layers = range(loader.model.config.num_hidden_layers)
    formats = {
        path: params[path].layout.format if isinstance(params[path], Matrix) else "float32"
        for path, declaration in loader.model.declarations().items()
        if any(rows.name.format(layer) in arrays for rows in declaration.rows for layer in layers)
    }
    return loader, params | loader.load(formats)


def _match(loader: Loader, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays by the names that the model declares, with their shapes checked."""
    if not isinstance(tensors, Mapping) or not tensors or not all(isinstance(name, str) for name in tensors):
        raise refuse("tensors", "a mapping from Hugging Face names to arrays, such as a state_dict()", tensors)
    model, arrays = loader.model, dict[str, Any]()
    for given, array in tensors.items():
        name = given.removeprefix(model.prefix)
        if name == HEAD and HEAD not in loader.tensors:
            name = model.vocabulary.weight.declaration.rows[0].name
        if name not in loader.tensors:
            close = difflib.get_close_matches(name, loader.tensors, n=1, cutoff=0)[0]
            raise InvalidArgument(f"the model has no tensor {given}; the nearest is {loader.tensors[close].name}")
        shape = array.shape if hasattr(array, "shape") else to_host(array, given).shape
        if tuple(shape) != (wanted := loader.tensors[name].shape):
            hint = "transpose it" if tuple(shape) == wanted[::-1] else "check that it belongs to this model"
            raise InvalidArgument(f"{given} has the shape {list(shape)}, but the model needs {list(wanted)}; {hint}")
        if name in arrays and not np.array_equal(to_host(arrays[name], given), to_host(array, given)):
            raise InvalidArgument(
                f"{given} differs from another entry for {name}, which is the same tensor in this model (a tied head "
                "is its embedding); give one of them"
            )
        arrays[name] = array
    return arrays
