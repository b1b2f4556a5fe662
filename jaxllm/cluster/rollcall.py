"""Counts the processes before JAX does.

JAX aborts over a missing process without saying which, and its coordinator silently shares a port that is in use. So
process 0 first listens on the coordinator's port itself. The others tell it who they are, it sends them all the same
verdict, and only then does it hand the port to JAX.
"""

import contextlib
import queue
import socket
import time

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.mesh.net.channel import Channel, Message, Natural, listen
from jaxllm.mesh.net.lobby import Lobby
from jaxllm.mesh.net.peers import Culprit

_ARRIVAL_SECONDS = 5.0  # for a connection to say who it is
_VERDICT_BYTES = 1 << 16
_RETRY_SECONDS = 0.05


class Arrival(Message, frozen=True):
    process: Natural
    num_processes: Natural
    versions: dict[str, str]


class Verdict(Message, frozen=True):
    mistake: str | None
    missing: list[Natural]
    waited: float  # seconds


def roll_call(host: str, port: int, bind: str, own: Arrival, timeout: float) -> str:
    """Wait until all the processes are here and agree. Returns the address at which the others reach this host.

    Process 0 listens at `bind`, and has let go of the port by the time that any process returns.
    """
    verdict, address = _answer(host, port, own, timeout) if own.process else _call(bind, port, own, timeout)
    if verdict.mistake:
        raise InvalidArgument(verdict.mistake)
    if missing := verdict.missing:
        if 1 < len(missing) == own.num_processes - 1:
            culprit = Culprit(0, "no other process reached it")
        else:
            culprit = Culprit(missing[0], "it did not reach the mesh's first process")
        raise Unavailable(
            f"process{'es' * (len(missing) > 1)} {', '.join(map(str, missing))} of {own.num_processes} did not arrive "
            f"within {verdict.waited:g} s; start every one, or raise join_timeout"
        ) from culprit
    return address


def reach_coordinator(host: str, port: int, timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection((host, port), min(timeout, _ARRIVAL_SECONDS))
            if connection.getsockname() != connection.getpeername():  # TCP can connect a free local port to itself
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"cannot reach the coordinator {host}:{port} after {timeout:g} s ({error}); check that "
                    "process 0 is running there and that the port is open, or raise join_timeout"
                ) from None
        time.sleep(_RETRY_SECONDS)


def _answer(host: str, port: int, own: Arrival, timeout: float) -> tuple[Verdict, str]:
    with reach_coordinator(host, port, timeout) as connection:
        try:
            channel = Channel(connection, _VERDICT_BYTES)
            with channel.within(timeout + _ARRIVAL_SECONDS):
                channel.send(own)
                return channel.receive(Verdict), connection.getsockname()[0]
        except OSError as error:
            raise Unavailable(
                f"{host}:{port} did not answer as a coordinator that is waiting for processes ({error}); check that "
                "coordinator names process 0, that it runs this version of jaxllm, and that no other program or "
                "older run has the port"
            ) from None


def _call(bind: str, port: int, own: Arrival, timeout: float) -> tuple[Verdict, str]:
    deadline, address, mistake = time.monotonic() + timeout, "127.0.0.1", None
    arrived: dict[Channel, int] = {}
    heard: queue.SimpleQueue[tuple[Channel, Arrival]] = queue.SimpleQueue()
    lobby = Lobby(_ARRIVAL_SECONDS, lambda channel: channel.receive(Arrival), lambda *caller: heard.put(caller))
    try:
        listener = listen(bind or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0"), port)
    except OSError as error:
        raise Unavailable(
            f"cannot open the coordinator's port {port} ({error.strerror}); choose another port, "
            "and give process_id 0 to one process only"
        ) from None
    with contextlib.ExitStack() as connections:
        connections.callback(lobby.clear)
        with listener:
            listener.settimeout(_RETRY_SECONDS)
            while len(arrived) < own.num_processes - 1 and time.monotonic() < deadline:
                if heard.empty():
                    with contextlib.suppress(OSError):  # nobody has called
                        lobby.accept(listener)
                    continue
                channel, arrival = heard.get()
                connection = connections.enter_context(channel.socket)
                if not mistake and (mistake := _mistake(arrival, own, list(arrived.values()))):
                    # Those still on their way should hear the cause too, but need not be waited for long.
                    deadline = min(deadline, time.monotonic() + _ARRIVAL_SECONDS)
                arrived[channel] = arrival.process
                if address.startswith(("127.", "::1")):
                    address = connection.getsockname()[0].removeprefix("::ffff:")
        verdict = Verdict(mistake, sorted(set(range(1, own.num_processes)) - set(arrived.values())), timeout)
        for channel in arrived:
            with contextlib.suppress(OSError):
                channel.send(verdict)
    return verdict, address


def _mistake(arrival: Arrival, own: Arrival, present: list[int]) -> str | None:
    ours, theirs = ({"num_processes": side.num_processes, **side.versions} for side in (own, arrival))
    for name, value in ours.items():
        if theirs.get(name) != value:
            return (
                f"the processes disagree on {name}: process 0 has {value}, but process {arrival.process} has "
                f"{theirs.get(name)}; it must be the same on every host"
            )
    if arrival.process >= own.num_processes:
        return f"a process has process_id {arrival.process}; number them from 0 to {own.num_processes - 1}"
    if arrival.process in (0, *present):
        return f"two processes have process_id {arrival.process}; number them from 0 to {own.num_processes - 1}"
    return None
