"""What most tools' quantized weights come down to, and how that becomes our blocks without a second rounding."""

from dataclasses import dataclass

import numpy as np

from jaxllm.kernels import imported
from jaxllm.kernels.formats import INT8, Format


@dataclass(frozen=True)
class Levels:
    """A weight is scale * code - offset. In int8 the offsets are zero, and in int4_symmetric eight times the scales."""

    codes: np.ndarray  # [rows, groups, 32]: int8 for int8, and else uint8 below 16
    scales: np.ndarray  # float32 [rows, groups]
    offsets: np.ndarray

    def values(self) -> np.ndarray:
        """float32 [rows, groups * 32]."""
        values = self.scales[..., None] * self.codes - self.offsets[..., None]
        return values.reshape(len(values), values.shape[1] * values.shape[2])

    def blocks(self, format: Format) -> np.ndarray:
        """The codes stay. A scale or a zero point that has more bits than a float16 is rounded to one."""
        if format != INT8:
            return imported.blocks_of(format.name, self.codes, self.scales, self.offsets)
        return np.concatenate([self.scales[..., None].astype(np.float16).view(np.uint8), self.codes.view(np.uint8)], -1)
