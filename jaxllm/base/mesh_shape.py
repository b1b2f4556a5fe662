"""The shape of a mesh, as users write it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument

STAGE, TENSOR = AXES = ("stage", "tensor")
DATA = "data"  # of a user's mesh: a replica for each of its entries
MODEL = "model"  # a user's other name for TENSOR


@dataclass(frozen=True)
class MeshShape:
    stages: int
    tensor: int

    @property
    def size(self) -> int:
        return self.stages * self.tensor

    def __str__(self) -> str:
        return f"{self.stages}x{self.tensor}"


def parse_mesh(text: object) -> MeshShape:
    match = (
        re.fullmatch(r"\s*([1-9][0-9]{0,3})\s*[xX×]\s*([1-9][0-9]{0,3})\s*", text) if isinstance(text, str) else None
    )
    if not match:
        raise refuse("mesh", "STAGESxTENSOR, such as 2x4 for two stages of four devices each", text)
    return MeshShape(int(match[1]), int(match[2]))


def read_axes(sizes: Mapping[str, int]) -> dict[str, str]:
    """The name that a user's mesh has for each of DATA, STAGE and TENSOR that it has, in that order."""
    if MODEL in sizes and TENSOR in sizes:
        raise InvalidArgument(f"mesh has both {MODEL!r} and {TENSOR!r}, which are two names of one axis; keep one")
    for name, size in sizes.items():
        if name not in (DATA, *AXES, MODEL) and size > 1:
            raise InvalidArgument(
                f"mesh has the unknown axis {name!r} of size {size}; "
                f"name each axis {DATA!r}, {STAGE!r}, or {TENSOR!r} (also called {MODEL!r})"
            )
    names = {DATA: DATA, STAGE: STAGE, TENSOR: MODEL if MODEL in sizes else TENSOR}
    return {axis: name for axis, name in names.items() if name in sizes}


def shapes_for(devices: int) -> list[MeshShape]:
    """Every mesh that uses all the devices, fewest stages first."""
    return [MeshShape(stages, devices // stages) for stages in range(1, devices + 1) if devices % stages == 0]
