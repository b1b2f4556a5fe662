"""The processes that share a mesh, and the little they tell each other. One process alone needs no JAX here."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from jaxllm.base.errors import InvalidArgument, JaxllmError, OutOfMemory, Unavailable
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import public_name
from jaxllm.mesh.net.peers import Culprit, Peers

T = TypeVar("T")

_URL = re.compile(r"""\b\w+://\S*[^\s'",;:.)]""")  # without the punctuation that follows it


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

    @property
    def peers(self) -> Peers:
        """For several processes. The first use connects them."""
        from jaxllm.mesh.distributed import peers_of

        return peers_of(self.processes)

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, as it comes out of JSON."""
        text = json.dumps(value).encode()
        texts = self.peers.gather(text) if self.count > 1 else {self.processes[0]: text}
        return [json.loads(texts[process]) for process in self.processes]

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which must launch no collective. If it fails on any process, it fails on all."""
        try:
            result = action()
        except BaseException as error:  # Ctrl-C too, or the others would wait for ever
            self.gather([isinstance(error, InvalidArgument) and error.code, describe_error(error)])
            raise
        for process, failure in zip(self.processes, self.gather(None), strict=True):
            if failure:
                invalid, reason = failure
                kind = OutOfMemory if invalid == OutOfMemory.code else InvalidArgument if invalid else Unavailable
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


def all_hosts(mesh: Any = None, replicas: Any = None) -> Hosts:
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
        with contextlib.suppress(ValueError, TypeError):  # a bad option is reported later, on every process
            wanted = -(-parse_mesh(mesh or "1x1").size * int(replicas or 1) // int(told or 2))
        gloo.listen_where_reachable()
        devices = find_devices(wanted)
    processes = tuple(sorted({device.process_index for device in devices}))
    if jax.process_index() not in processes:
        raise InvalidArgument(f"mesh has no device of process {jax.process_index()}; load it only where it has some")
    if len(processes) > 1 and devices[0].platform == "cpu":
        gloo.prepare_process()
    return Hosts(processes, processes.index(jax.process_index()))
