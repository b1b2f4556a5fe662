"""Links for CPUs that send each row straight to the devices that need it, on pipes that stay open.

The native side has one operation: it posts rows to some devices, and waits for the rows of some others. All arithmetic
stays in XLA, and adds in the order of the devices, so each gets the same bits.

Both ends of a pipe must make their exchanges in one order, but XLA orders operations only by their data. So each
exchange takes the ledger from the one before it, through a reference that `begin` makes for the program.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.base.mesh_shape import AXES, STAGE, TENSOR
from jaxllm.kernels.native.kernels import native_call
from jaxllm.mesh.gloo import GlooLinks
from jaxllm.mesh.links import LEDGER, Partial, decode, encode
from jaxllm.mesh.net.peers import Culprit
from jaxllm.mesh.pipes import Pipes

PIECE_ROWS = 64  # the fewest that are worth a product of their own
MAX_PIECES = 4

_LEDGER_WORDS = LEDGER.itemsize // 4
_FAILURE = re.compile(r"jaxllm links: device (\d+): ([a-z ]+)\.")  # as links.cc words it
_REASONS = {
    "closed": "it closed its links",
    "out of step": "it sent rows that were not due",
    "not authentic": "its rows are not authentic: they were changed, replayed or reordered",
}


@dataclass(frozen=True)
class Routes:
    """For each kind of exchange, [devices, slots]: the devices whose rows each one gets, or -1 for zeros."""

    stage: np.ndarray
    previous_stage: np.ndarray
    last_stage: np.ndarray
    last_device: np.ndarray

    @classmethod
    def of(cls, stages: int, tensor: int) -> Self:
        devices = np.arange(stages * tensor, dtype=np.int32)[:, None]
        return cls(
            stage=devices // tensor * tensor + np.arange(tensor, dtype=np.int32),
            previous_stage=np.maximum(devices - tensor, -1),
            last_stage=devices % tensor + (stages - 1) * tensor,
            last_device=np.full_like(devices, len(devices) - 1),
        )

    def pairs(self) -> set[tuple[int, int]]:
        """The devices that need a pipe between them."""
        return {
            (min(device, source), max(device, source))
            for table in vars(self).values()
            for device, sources in enumerate(table.tolist())
            for source in sources
            if source not in (-1, device)
        }


@dataclass(frozen=True, eq=False)
class NativeLinks:
    twin: GlooLinks  # between the same devices, and with the same `sync_dtype`
    routes: Routes
    pipes: Pipes
    _ledger: Any = None  # a reference, once a program has begun
    name: ClassVar[str] = "native"

    @classmethod
    def open(cls, twin: GlooLinks) -> Self:
        """Every process of the mesh calls it."""
        routes = Routes.of(*twin.mesh.devices.shape)
        return cls(twin, routes, Pipes(twin.mesh, twin.hosts, routes.pairs()))

    @property
    def identical_programs(self) -> bool:
        return self.twin.identical_programs  # gradients go through the twin, with the same kernels

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    def connect(self) -> None:
        """The pipes are open already."""

    def close(self) -> None:
        self.pipes.close()

    @contextmanager
    def naming_losses(self) -> Iterator[None]:
        with self.twin.naming_losses():
            try:
                yield
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if self.twin.hosts.count == 1 or not (found := _FAILURE.search(str(error))):
                    raise
                process, peers = self.pipes.owners[int(found[1])], self.twin.hosts.peers
                suspect = Culprit(process, _REASONS.get(found[2], found[2])) if process != peers.process else None
                if not (suspect or found[2] == "alarm"):
                    raise
                raise peers.lost(suspect)  # noqa: B904 - it has its cause

    def differentiable(self) -> GlooLinks:
        return self.twin.differentiable()

    def begin(self) -> Self:
        ledger = jnp.zeros(_LEDGER_WORDS, jnp.uint32).at[0].set(lax.axis_index(AXES).astype(jnp.uint32))
        return replace(self, _ledger=jax.new_ref(ledger))

    def ledger(self) -> jax.Array:
        return self._ledger[...][None]

    def all_reduce(self, partial: Partial, x: jax.Array, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
        if self.twin.mesh.shape[TENSOR] == 1:
            return partial(x, live)
        wire, route = self._wire(dtype), self.routes.stage
        size = max(PIECE_ROWS, -(-len(x) // MAX_PIECES)) if self.pipes.over_network else len(x)
        for start in range(0, len(x), size):
            piece, last = x[start : start + size], start + size >= len(x)
            if start:  # or XLA might compute every piece before it posts the first
                piece, _ = lax.optimization_barrier((piece, self._ledger[...]))
            rows = jnp.clip(live - start, 0, len(piece))
            y = partial(piece, rows)
            parts = self._exchange(route, packet := encode(y, wire), rows, rows, _like(packet, len(x) * last))
        parts = decode(parts, wire, y.shape[1])
        return functools.reduce(operator.add, (parts[:, slot] for slot in range(parts.shape[1])))

    def all_gather(self, x: jax.Array, live: jax.Array) -> jax.Array:
        if self.twin.mesh.shape[TENSOR] == 1:
            return x
        wire = self._wire(jnp.dtype(jnp.float32))
        return decode(self._move(self.routes.stage, encode(x, wire), live), wire, x.shape[1]).reshape(len(x), -1)

    def to_next_stage(self, x: jax.Array, live: jax.Array, arriving: jax.Array) -> Callable[[], jax.Array]:
        wire, route = self._wire(x.dtype), self.routes.previous_stage
        self._exchange(route, packet := encode(x, wire), live, arriving, _like(packet, 0))

        def wait() -> jax.Array:
            arrived = self._exchange(route, jnp.zeros(0), 0, 0, _like(packet, len(x)))
            return decode(arrived[:, 0], wire, x.shape[1]).astype(x.dtype)

        return wait

    def from_last_stage(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return x if self.twin.mesh.shape[STAGE] == 1 else self._move(self.routes.last_stage, x, live)[:, 0]

    def from_last_device(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return x if self.twin.mesh.size == 1 else self._move(self.routes.last_device, x, live)[:, 0]

    def _wire(self, dtype: jnp.dtype) -> str:
        return self.twin.sync_dtype or jnp.dtype(dtype).name

    def _move(self, route: np.ndarray, x: jax.Array, live: jax.Array) -> jax.Array:
        return self._exchange(route, x, live, live, _like(x, len(x)))

    def _exchange(
        self, route: np.ndarray, x: jax.Array, sending: Any, arriving: Any, awaited: jax.ShapeDtypeStruct
    ) -> jax.Array:
        """Post x unless it is empty. Then, unless `awaited` is, wait for all that was posted: [rows, slots, ...]."""
        out = jax.ShapeDtypeStruct((awaited.shape[0], route.shape[1], *awaited.shape[1:]), awaited.dtype)
        call = native_call("exchange", (jax.ShapeDtypeStruct((_LEDGER_WORDS,), np.uint32), out))
        operands = self._ledger[...], x, jnp.int32(sending), jnp.int32(arriving)
        self._ledger[...], result = call(*operands, mesh=np.int32(self.pipes.number), sources=route.ravel())
        return result


def _like(x: jax.Array, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)
