"""How a model says where each parameter comes from. The loader, the planner and the shard plan all work from these."""

from dataclasses import dataclass, replace
from typing import Literal

from jaxllm.mesh.rules import Axis

# Which stages hold a parameter: each for its own layers, the first, the last, or the first and the last.
Place = Literal["layers", "first", "last", "ends"]


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint, or a weight and its bias."""

    name: str  # without the model's prefix; {} stands for the layer
    rows: str | tuple[str, ...]  # the logical axis of its outputs, or several if it holds several projections
    transposed: bool = False  # it is saved as [inputs, outputs]
    interleaved: bool = False  # its projections take turns: for each KV head, or in an MLP row by row
    pieces: tuple[str, ...] = ()  # of the experts' tensor: names under which files may keep each {expert}'s projections

    @property
    def axes(self) -> tuple[str, ...]:
        return (self.rows,) if isinstance(self.rows, str) else self.rows

    def in_layer(self, layer: int) -> "Stored":
        return replace(self, name=self.name.format(layer))


@dataclass(frozen=True)
class Declaration:
    """One parameter: a stack of matrices, or of vectors, with a slot for each of a stage's layers."""

    tensors: tuple[Stored, ...]  # fused in this order, except at the "ends": one is the first stage's, one the last's
    columns: str | None = None  # the logical axis of a matrix's inputs
    role: str | None = None  # tells the quantizer what a matrix does; None is never quantized
    place: Place = "layers"
    layers: tuple[int, ...] | None = None  # that have it, if not all do
    experts: bool = False  # its one tensor is a stack of the experts', and a layer has a slot for each

    def __post_init__(self) -> None:
        for tensor in self.tensors:
            if ("{}" in tensor.name) != (self.place == "layers"):
                raise ValueError(f'{tensor.name} needs either {{}} for its layer, or place="first" or "last"')

    @property
    def name(self) -> str:
        return self.tensors[0].name

    @property
    def rows(self) -> tuple[str, ...]:
        """The logical axes that lie end to end in one slot's rows."""
        fused = self.tensors[:1] if self.place == "ends" else self.tensors
        return tuple(axis for tensor in fused for axis in tensor.axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Of the stack, for its PartitionSpec."""
        slots = ("layers", "experts") if self.experts else "layers" if self.place == "layers" else "ends"
        return slots, self.rows, *([self.columns] if self.columns else [])

    def names_for(self, held: range, depth: int) -> list[str]:
        """Its tensors that go with the layers `held`, of a model that has `depth`."""
        if self.place == "layers":
            return [tensor.name.format(layer) for layer in self.among(held) for tensor in self.tensors]
        at = {"first": held.start == 0, "last": held.stop == depth}
        places = ("first", "last") if self.place == "ends" else (self.place,) * len(self.tensors)
        return [tensor.name for tensor, place in zip(self.tensors, places, strict=True) if at[place]]

    def among(self, layers: range) -> list[int]:
        """Those of some layers that have it."""
        return [layer for layer in layers if self.layers is None or layer in self.layers]
