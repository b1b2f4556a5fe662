"""Which part of which tensor goes where in a device's parameters. It all follows from declarations; nothing is read."""

from dataclasses import dataclass

import numpy as np

from jaxllm.kernels.formats import Format, Layout
from jaxllm.mesh.plan import ShardPlan, Split
from jaxllm.models.declarations import Declaration, Stored
from jaxllm.weights.source import Slice


@dataclass(frozen=True, eq=False)
class Cut:
    """A slice to read, and where its rows go."""

    part: Slice
    moves: list[tuple[int, slice | np.ndarray]]  # the row of the slot at which some of the slice's rows start


def slots_of(declaration: Declaration, plan: ShardPlan, stage: int) -> list[list[Stored]]:
    """For each slot that a stage fills, or each layer's run of experts, the tensors that are fused into it."""
    first, last = plan.ends_of(stage)
    if declaration.place == "ends":
        held = [tensor for tensor, here in zip(declaration.tensors, (first, last), strict=True) if here]
        return [[tensor] for tensor in dict.fromkeys(held)]  # once if tied
    own = declaration.among(plan.layers[stage])
    layers = {"layers": own, "first": [0] * first, "last": [0] * last}[declaration.place]
    return [[tensor.in_layer(layer) for tensor in declaration.tensors] for layer in layers]


def slot_count(declaration: Declaration, plan: ShardPlan, stage: int | None = None) -> int:
    """The slots that a stage fills. By default, those of the fullest: shards have one shape, so all have as many."""
    if declaration.place == "layers":
        stages = plan.layers if stage is None else [plan.layers[stage]]
        experts = plan.splits["experts"].width if declaration.experts else 1
        return max(len(declaration.among(layers)) for layers in stages) * experts
    return max(
        len(slots_of(declaration, plan, one)) for one in ((0, plan.shape.stages - 1) if stage is None else (stage,))
    )


def column_split(declaration: Declaration, plan: ShardPlan, format: Format) -> Split | None:
    if declaration.columns is None:
        return None
    split = plan.splits[declaration.columns]
    return split.widened() if format.quantized else split


def slot_layout(declaration: Declaration, plan: ShardPlan, format: Format) -> Layout:
    """One slot on one device, padding included. A vector has one column."""
    columns = column_split(declaration, plan, format)
    return Layout(format, sum(plan.splits[axis].width for axis in declaration.rows), columns.width if columns else 1)


def stack_cuts(declaration: Declaration, plan: ShardPlan, format: Format, stage: int, rank: int) -> list[list[Cut]]:
    """What the device `rank` of a stage reads for each slot of its stack. For padding it reads nothing."""
    columns = column_split(declaration, plan, format)
    layers = slots_of(declaration, plan, stage)
    if not declaration.experts:
        return [slot_cuts(tensors, plan, rank, columns) for tensors in layers]
    own, width = plan.splits["experts"].ranges[rank], plan.splits["experts"].width
    return [
        slot_cuts(tensors, plan, rank, columns, own[index]) if index < len(own) else []
        for tensors in layers
        for index in range(width)
    ]


def slot_cuts(tensors: list[Stored], plan: ShardPlan, rank: int, columns: Split | None, expert: int = 0) -> list[Cut]:
    """For one slot.

    A slot holds the device's share of each projection, padded to that axis's width. A tensor with several projections
    holds them whole, one after another, or else interleaved: a run of rows for each KV head, with that head's share of
    every projection in turn. In an MLP a run has one row of each. Then one slice of whole runs serves them all.
    """
    if columns and not columns.ranges[rank]:
        return []
    cuts: dict[Slice, Cut] = {}
    row_in_slot, kv_heads = 0, plan.splits["kv_heads"].size // plan.splits["head_dim"].size
    for tensor in tensors:
        splits = [plan.splits[axis] for axis in tensor.axes]
        runs = 1
        if tensor.interleaved:
            runs = kv_heads if "kv_heads" in tensor.axes else splits[0].size
        shares, first = [split.size // runs for split in splits], expert * sum(split.size for split in splits)
        for index, (split, share) in enumerate(zip(splits, shares, strict=True)):
            if own := split.ranges[rank]:
                rows, picked = _locate(own, sum(shares[:index]), share, sum(shares) if tensor.interleaved else None)
                part = Slice(
                    tensor.name, range(first + rows.start, first + rows.stop), columns.ranges[rank] if columns else None
                )
                cuts.setdefault(part, Cut(part, [])).moves.append((row_in_slot, picked))
            row_in_slot += split.width
    return list(cuts.values())


def _locate(own: range, offset: int, share: int, run: int | None) -> tuple[range, slice | np.ndarray]:
    """A tensor's rows that cover the rows `own` of one projection, and which of them those are."""
    if run is None:
        return range(offset + own.start, offset + own.stop), slice(None)
    runs, within = np.divmod(own, share)
    first, last = int(runs[0]), int(runs[-1])
    return range(first * run, (last + 1) * run), (runs - first) * run + offset + within
