"""Matrices that are published in MXFP4, as two tensors of bytes: codes in NAME_blocks, and exponents in NAME_scales."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import MXFP4
from jaxllm.kernels.mxfp4 import blocks_of
from jaxllm.weights.headers import BYTES
from jaxllm.weights.source import Slice, Source, TensorInfo

CODES, EXPONENTS = MXFP4_PARTS = "_blocks", "_scales"


def with_mxfp4(source: Source) -> Source:
    """The same source, in which each such pair is the one tensor NAME."""
    names = source.names()
    paired = {name.removesuffix(CODES) for name in names if name.endswith(CODES)}
    paired = {name for name in paired if name + EXPONENTS in names and name not in names}
    return cast(Source, _Paired(source, paired)) if paired else source


class _Paired:
    def __init__(self, source: Source, paired: set[str]) -> None:
        self._source, self._paired = source, paired

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def names(self) -> Collection[str]:
        parts = {name + part: name for name in self._paired for part in MXFP4_PARTS}
        return dict.fromkeys(parts.get(name, name) for name in self._source.names()).keys()

    def at_hand(self, name: str) -> bool:
        return all(self._source.at_hand(name + part) for part in (MXFP4_PARTS if name in self._paired else [""]))

    def info(self, name: str) -> TensorInfo:
        if name not in self._paired:
            return self._source.info(name)
        codes, exponents = (self._source.info(name + part) for part in MXFP4_PARTS)
        shape = exponents.shape
        if len(shape) < 2 or codes.shape != (*shape, MXFP4.group // 2) or {codes.format, exponents.format} != {BYTES}:
            raise InvalidArgument(
                f"{codes.file}: {name}{CODES} ({codes.format} {list(codes.shape)}) and {name}{EXPONENTS} "
                f"({exponents.format} {list(shape)}) are not the bytes of one MXFP4 tensor; download the model again"
            )
        return TensorInfo((*shape[:-1], shape[-1] * MXFP4.group), MXFP4, codes.file)

    def fetch(self, slices: Sequence[Slice]) -> None:
        self._source.fetch([each for part in slices for each in self._parts(part)])

    def read(self, part: Slice) -> np.ndarray:
        if part.name not in self._paired:
            return self._source.read(part)
        pairs, exponents = map(self._source.read, self._parts(part))
        groups = MXFP4.slice(part.columns) if part.columns else range(exponents.shape[1])
        pairs = pairs.reshape(*exponents.shape, -1)[:, groups.start : groups.stop]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:2], -1)  # neighbours share a byte
        return blocks_of(exponents[:, groups.start : groups.stop], codes)

    def _parts(self, part: Slice) -> list[Slice]:
        if part.name not in self._paired:
            return [part]
        rows, groups = part.rows, self.info(part.name).shape[-1] // MXFP4.group
        return [
            Slice(part.name + CODES, range(rows.start * groups, rows.stop * groups)),
            Slice(part.name + EXPONENTS, rows),
        ]
