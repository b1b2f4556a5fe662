"""Each tensor that transformers has, as rows of the file's. The converter moves whole rows, so no block is ever cut.

A stack of matrices counts as one tall matrix, and a vector as a column.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from jaxllm.base.jsonfile import Settings
from jaxllm.weights.gguf.families import Family
from jaxllm.weights.gguf.header import Entry

ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # they go in the config
_NUMBER = re.compile(r"(?<=\.)\d+\b")
_BARE = ("experts.gate_up_proj", "experts.down_proj", "sinks")  # parameters that are no module's `weight`


@dataclass(frozen=True)
class Run:
    """Neighbouring rows of a tensor in the file, of which those `picked` are the rows `places` of a slice."""

    entry: Entry
    span: range  # bytes
    rows: int
    picked: np.ndarray
    places: np.ndarray


@dataclass(frozen=True)
class View:
    """Take the rows of `entries` end to end, from `start` on. Laid out as `grid`, they are read in the order `axes`."""

    entries: tuple[Entry, ...]  # of one shape
    grid: tuple[int, ...]
    axes: tuple[int, ...] = (0,)
    start: int = 0
    shift: float = 0  # to take off every value

    @classmethod
    def of(cls, entry: Entry) -> "View":
        return cls((entry,), (_flat_shape(entry)[0],))

    @property
    def shape(self) -> tuple[int, ...]:
        return math.prod(self.grid), *_flat_shape(self.entries[0])[1:]

    def runs(self, rows: range, most: int | None = None) -> Iterator[Run]:
        """Where some rows are, in runs of at `most` so many."""
        index = np.unravel_index(np.arange(rows.start, rows.stop), [self.grid[axis] for axis in self.axes])
        stored = np.ravel_multi_index([index[axis] for axis in np.argsort(self.axes)], self.grid) + self.start
        order = np.argsort(stored, kind="stable")
        which, stored = np.divmod(stored[order], _flat_shape(self.entries[0])[0])
        apart = (np.diff(which) > 0) | (np.diff(stored) > 2)  # half a head is every other row
        edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(stored)]
        for edge, end in pairwise(edges):
            for start in range(edge, end, step := most or max(end - edge, 1)):
                own, entry = stored[start : min(start + step, end)], self.entries[which[start]]
                first, count, size = int(own[0]), int(own[-1] - own[0]) + 1, entry.nbytes(math.prod(self.shape[1:]))
                span = range(entry.offset + first * size, entry.offset + (first + count) * size)
                yield Run(entry, span, count, own - first, order[start : start + len(own)])


def make_views(family: Family, settings: Settings, entries: Mapping[str, Entry]) -> dict[str, View]:
    """By transformers' names. A tensor that the family does not have keeps its own, and the loader objects to it."""
    heads = settings.size("attention.head_count")
    kv_heads = settings.size("attention.head_count_kv", heads)
    views = {name: View.of(entry) for name, entry in entries.items() if name not in ROPE_FACTORS}

    def arranged(view: View, *grid: int, axes: tuple[int, ...]) -> View:
        """One size in the grid is -1, for the rest."""
        rest, left = divmod(view.shape[0], -math.prod(grid))
        if left:
            raise settings.error(
                f"{view.entries[0].name} has {view.shape[0]} rows, which do not fit {heads} heads and {kv_heads} "
                "KV heads; convert the model again"
            )
        return replace(view, grid=tuple(rest if size < 0 else size for size in grid), axes=axes)

    for name, view in list(views.items()):
        if ".attn_qkv." in name and "blk.{}.attn_qkv" not in family.names:  # written with --fuse-qkv
            size = arranged(views.pop(name), heads + 2 * kv_heads, -1, axes=(0, 1)).grid[1]
            for letter, start, count in ("q", 0, heads), ("k", heads, kv_heads), ("v", heads + kv_heads, kv_heads):
                views[name.replace("qkv", letter)] = replace(view, grid=(count * size,), start=start * size)
        elif ".ffn_gate_exps." in name and (up := entries.get(name.replace("gate", "up"))):
            if up.shape != (gate := entries[name]).shape:
                raise settings.error(f"{name} and {up.name} differ in shape; convert the model again")
            del views[name], views[up.name]
            views[name.replace("gate", "gate_up")] = View((gate, up), (2 * view.shape[0],))

    for name, view in views.items():
        if family.paired_rotation and (".attn_q." in name or ".attn_k." in name):
            views[name] = arranged(view, heads if ".attn_q." in name else kv_heads, -1, 2, axes=(0, 2, 1))
        elif family.qkv_by_head and ".attn_qkv." in name:
            views[name] = arranged(view, 3, heads, -1, axes=(1, 0, 2))
        elif ".ffn_gate_up_exps." in name and len(view.entries) == 2:
            axes = (1, 2, 0) if family.alternating_gate else (1, 0, 2)
            views[name] = arranged(view, 2, view.entries[0].shape[0], -1, axes=axes)
        elif name.endswith("norm.weight"):
            views[name] = replace(view, shift=family.norm_shift)
        elif name == "output.weight" and "token_embd.weight" in views:  # only Gemma's embedding loses its padding
            views[name] = replace(view, grid=(min(view.shape[0], views["token_embd.weight"].shape[0]),))
    return {_renamed(family, name): view for name, view in views.items()}


def _renamed(family: Family, name: str) -> str:
    module, _, kind = name.rpartition(".")
    own = family.names.get(_NUMBER.sub("{}", module))
    if own is None or "{" in module:
        return name
    own = own.format(*_NUMBER.findall(module))
    return f"{own}_{kind}".removesuffix("_weight") if own.endswith(_BARE) else f"{own}.{kind}"


def _flat_shape(entry: Entry) -> tuple[int, ...]:
    if len(entry.shape) == 1 or entry.name.endswith(".bias"):
        return (math.prod(entry.shape),)
    return math.prod(entry.shape[:-1]), entry.shape[-1]
