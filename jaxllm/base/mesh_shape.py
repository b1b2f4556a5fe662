"""The shape of a mesh, as users write it."""

import re
from dataclasses import dataclass

from jaxllm.base.declare import refuse

STAGE, TENSOR = AXES = ("stage", "tensor")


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


def shapes_for(devices: int) -> list[MeshShape]:
    """Every mesh that uses all the devices, fewest stages first."""
    return [MeshShape(stages, devices // stages) for stages in range(1, devices + 1) if devices % stages == 0]
