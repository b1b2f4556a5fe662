"""The processes that share a mesh, and the little they tell each other. One process alone needs no JAX here."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import public_name

T = TypeVar("T")

_BLOCK = 1024  # bytes; a message that fits takes one round
_URL = re.compile(r"""\b\w+://\S*[^\s'",;:.)]""")  # without the punctuation that follows it


class Culprit(Exception):
    """Which process is to blame, and for what. An error that the other processes raise has it as its `__cause__`."""

    def __init__(self, process: int, reason: str) -> None:
        super().__init__(process, reason)
        self.process, self.reason = process, reason


def describe_error(error: BaseException) -> str:
    """For another process, which will not see its traceback, and may pass it to clients."""
    return with_public_urls(str(error) if isinstance(error, JaxllmError) else f"{type(error).__name__}: {error}")


def with_public_urls(text: str) -> str:
    """A library's error may quote a URL with its password or signature."""
    return _URL.sub(lambda url: public_name(url[0]), text)


@dataclass(frozen=True)
class Hosts:
    """Every method is collective, and waits for the slowest process."""

    processes: tuple[int, ...] = (0,)  # by JAX's process index
    index: int = 0  # of this one, in `processes`

    @property
    def count(self) -> int:
        return len(self.processes)

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, as it comes out of JSON."""
        text = json.dumps(value).encode()
        if self.count == 1:
            return [json.loads(text)]
        message, size = len(text).to_bytes(4, "little") + text, _BLOCK
        while True:
            rows = _exchanger(self.processes)(message[:size].ljust(size))
            if (longest := 4 + max(int.from_bytes(row[:4], "little") for row in rows)) <= size:
                return [json.loads(row[4:]) for row in rows]
            size = 1 << longest.bit_length()

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which must launch no collective. If it fails on any process, it fails on all."""
        try:
            result = action()
        except BaseException as error:  # Ctrl-C too, or the others would wait for ever
            self.gather([isinstance(error, InvalidArgument), describe_error(error)])
            raise
        for process, failure in zip(self.processes, self.gather(None), strict=True):
            if failure:
                invalid, reason = failure
                kind = InvalidArgument if invalid else Unavailable
                raise kind(f"process {process} failed: {reason}") from Culprit(process, reason)
        return result

    def check_same(self, facts: Mapping[str, Any], way_out: str) -> None:
        """Raise on every process, naming the first of `facts` that differs. A process that cannot tell says None."""
        everyone = self.gather(facts)
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            told = [
                (process, theirs.get(name, "none")) for process, theirs in zip(self.processes, everyone, strict=True)
            ]
            for (one, first), (other, second) in pairwise(pair for pair in told if pair[1] is not None):
                if first != second:
                    raise InvalidArgument(
                        f"the processes disagree on {name}: process {one} has {first}, "
                        f"but process {other} has {second}; {way_out}"
                    )


def all_hosts(mesh: Any = None) -> Hosts:
    """The processes of a Mesh. For a shape or None, all that joined jax.distributed, which starts JAX's devices."""
    if "jax" not in sys.modules:
        return Hosts()
    import jax

    from jaxllm.mesh import gloo
    from jaxllm.mesh.devices import find_devices

    if not jax.distributed.is_initialized():
        return Hosts()
    if isinstance(mesh, jax.sharding.Mesh):
        devices = list(mesh.devices.flat)
    else:
        # JAX tells the number of processes only once it is too late to add virtual devices. Spare ones do no harm.
        told = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("SLURM_NTASKS")
        wanted = 1
        with contextlib.suppress(ValueError):  # a bad shape is reported later, on every process
            wanted = -(-parse_mesh(mesh).size // int(told or 2))
        devices = find_devices(wanted)
    processes = tuple(sorted({device.process_index for device in devices}))
    if jax.process_index() not in processes:
        raise InvalidArgument(f"mesh has no device of process {jax.process_index()}; load it only where it has some")
    if len(processes) > 1 and devices[0].platform == "cpu":
        gloo.prepare_process()
    return Hosts(processes, processes.index(jax.process_index()))


@functools.cache
def _exchanger(processes: tuple[int, ...]) -> Callable[[bytes], list[bytes]]:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from jaxllm.mesh import gloo

    mesh = Mesh(np.array([jax.local_devices(process)[0] for process in processes]), ("process",))
    sharding = NamedSharding(mesh, PartitionSpec("process"))
    on_cpu = jax.default_backend() == "cpu"
    options = gloo.COMPILER_OPTIONS if on_cpu else {}
    spread = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=options)

    def exchange(block: bytes) -> list[bytes]:
        own = np.frombuffer(block, np.uint8)[None]
        try:
            with jax.set_mesh(mesh):
                rows = spread(jax.make_array_from_callback((len(processes), len(block)), sharding, lambda _: own))
            return [row.tobytes() for row in np.asarray(rows)]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise Unavailable(f"lost contact with another process: {error}") from error

    with gloo.connecting(everyone=len(processes) == jax.process_count()) if on_cpu else contextlib.nullcontext():
        exchange(bytes(_BLOCK))
    return exchange
