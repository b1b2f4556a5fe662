"""Replicas in a script that runs as several processes.

A *team* is the processes of one replica, or one process with all the replicas that it has. Every process makes the same
calls, and so deals a call's requests alike. Each team runs its own, and its first process tells all the others.
"""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from jaxllm.api.lockstep import Collective, collective_call
from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable
from jaxllm.base.progress import Advance
from jaxllm.engine.calls import run_all, run_streaming
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.generation import Generation
from jaxllm.engine.outputs import Chunk
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.router import Served
from jaxllm.mesh.hosts import Hosts, describe_error
from jaxllm.text.tools import ToolCall

if TYPE_CHECKING:
    from jax.sharding import Mesh

_ERRORS = {kind.__name__: kind for kind in (JaxllmError, InvalidArgument, Overloaded, Unavailable, Aborted)}


class Spread(Collective):
    def __init__(self, hosts: Hosts, meshes: Sequence["Mesh"], own: Served) -> None:
        """`own` runs the requests of this process's team."""
        self.join(hosts)
        self.meshes, self.own, self.stopped = meshes, own, own.stopped
        self.intake = dataclasses.replace(own.intake, seeds=random.Random(self.identity))
        self._teams = [min(device.process_index for device in mesh.devices.flat) for mesh in meshes]  # by replica
        self._team = next(team for team, mesh in zip(self._teams, meshes, strict=True) if mesh.local_devices)
        self._turns = itertools.cycle(self._teams)  # for streams and sessions
        self._homes: WeakKeyDictionary[Pinned, int] = WeakKeyDictionary()
        self._streams = itertools.count()

    def run_all(self, requests: Sequence[Request], advance: Advance) -> list[list[Any]]:
        """A list is dealt from the first replica on, so its next turn finds the prefixes of this one."""
        if requests and (pinned := requests[0].pinned):
            return [self._run_in_session(requests[0], pinned)]
        teams = list(itertools.islice(itertools.cycle(self._teams), len(requests)))
        own = [request for request, team in zip(requests, teams, strict=True) if team == self._team]
        kind = _result_type(requests[0]) if requests else Any
        told = self._tell(lambda: run_all(self.own, own, advance), list[list[kind]])  # type: ignore[valid-type]
        advance(len(requests) - len(own))
        results = {team: iter(told[team]) for team in self._teams}
        return [next(results[team]) for team in teams]

    def run_streaming(self, request: Request) -> Iterator[Chunk]:
        """The team is chosen now, while the processes are known to be in the same call."""
        return self._chunks(request, next(self._turns), next(self._streams))

    def unpin(self, pinned: Pinned) -> None:
        if self._homes.get(pinned) == self._team:
            self.own.unpin(pinned)

    def close(self) -> None:
        self.own.close()

    def _chunks(self, request: Request, team: int, number: int) -> Iterator[Chunk]:
        with closing(run_streaming(self.own, request)) as chunks:
            while True:
                state = {"stream": (self, number), "being open": not self.stopped.done()}
                with collective_call(self.hosts, "the next chunk of a stream", state):
                    chunk = self._tell(lambda: next(chunks) if team == self._team else None, Chunk | None)[team]
                yield chunk
                if chunk.finish_reason:
                    return

    def _run_in_session(self, request: Request, pinned: Pinned) -> list[Any]:
        """Every process checks the session's next call, and so must know how far its layers are."""
        if pinned not in self._homes:
            self._homes[pinned] = next(self._turns)
        team = self._homes[pinned]

        def run() -> tuple | None:
            return (run_all(self.own, [request])[0], dict(pinned.seen)) if team == self._team else None

        results, seen = self._tell(run, tuple[list[list[np.ndarray]], dict[int, int]] | None)[team]
        for layer, tokens in seen.items():
            pinned.seen[layer] = tokens
        return results

    def _tell(self, action: Callable[[], Any], kind: Any) -> dict[int, Any]:
        """What the action gave in each team. If it fails in any, it fails in all."""
        first = self.hosts.processes[self.hosts.index] == self._team
        try:
            result = action()
            report = _encode((None, result if first else None))
        except BaseException as error:  # Ctrl-C too, or the others would wait for ever
            ours = (
                error if isinstance(error, JaxllmError) else Unavailable(f"a replica failed: {describe_error(error)}")
            )
            self.hosts.peers.gather(_encode(((type(ours).__name__, str(ours), ours.param, ours.code), None)))
            raise
        reports = self.hosts.peers.gather(report)
        decoder = msgspec.msgpack.Decoder(tuple[list | None, kind | None], dec_hook=_restore)
        told = {}
        for process in self.hosts.processes:
            failure, told[process] = decoder.decode(reports[process])
            if failure:
                name, message, param, code = failure
                raise _ERRORS.get(name, JaxllmError)(message, param=param, code=code)
        return told


def _result_type(request: Request) -> Any:
    return (
        Chunk if isinstance(request, Generation) else np.ndarray if isinstance(request, Embedding) else list[np.ndarray]
    )


def _encode(value: Any) -> bytes:
    def plain(array: np.ndarray | np.generic) -> Any:
        return array.item() if isinstance(array, np.generic) else (array.shape, array.astype(np.float32).tobytes())

    return msgspec.msgpack.encode(value, enc_hook=plain)


def _restore(kind: type, value: Any) -> Any:
    return ToolCall(value) if kind is ToolCall else np.frombuffer(value[1], np.float32).reshape(value[0]).copy()
