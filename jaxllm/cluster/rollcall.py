"""Counts the processes before JAX does. It aborts over a missing one without saying which, and shares a busy port."""

import contextlib
import json
import socket
import time
from typing import Any

from jaxllm.base.errors import InvalidArgument, Unavailable

_MAX_LINE = 1 << 16
_HELLO_SECONDS = 5.0  # for a connection to say who it is
_RETRY_SECONDS = 0.05


def roll_call(host: str, port: int, bind: str, process: int, facts: dict[str, Any], timeout: float) -> str:
    """Wait until all `facts["num_processes"]` are here with the same facts. Returns this host's address among them.

    Process 0 listens at `bind`, and has let go of the port by the time that any process returns.
    """
    if process == 0:
        return _call(bind, port, facts, timeout)
    with connect(host, port, timeout) as connection:
        try:
            _say(connection, {"process": process, "facts": facts})
            verdict = _hear(connection, timeout + _HELLO_SECONDS)["verdict"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Unavailable(
                f"{host}:{port} did not answer as a coordinator that is waiting for processes ({error}); "
                "check that coordinator names process 0, and that no other program or older run has the port"
            ) from None
        _obey(verdict)
        return connection.getsockname()[0]


def connect(host: str, port: int, timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection((host, port), min(timeout, _HELLO_SECONDS))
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


def _call(bind: str, port: int, facts: dict[str, Any], timeout: float) -> str:
    deadline, count = time.monotonic() + timeout, facts["num_processes"]
    arrived: list[tuple[Any, socket.socket]] = []
    address, verdict = "127.0.0.1", None
    with contextlib.ExitStack() as connections:
        with _listen(bind, port) as listener:
            while len(arrived) < count - 1 and (left := deadline - time.monotonic()) > 0:
                listener.settimeout(left)
                with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # a stray
                    connection = connections.enter_context(listener.accept()[0])
                    hello = _hear(connection, _HELLO_SECONDS)
                    if fault := _fault(hello["process"], hello["facts"], facts, [p for p, _ in arrived]):
                        # Those still on their way should hear the cause too, but need not be waited for long.
                        verdict, deadline = verdict or [True, fault], min(deadline, time.monotonic() + _HELLO_SECONDS)
                    arrived.append((hello["process"], connection))
                    if address.startswith(("127.", "::1")):
                        address = connection.getsockname()[0].removeprefix("::ffff:")
        if not verdict and (missing := sorted(set(range(1, count)) - {process for process, _ in arrived})):
            names = f"process{'es' * (len(missing) > 1)} {', '.join(map(str, missing))} of {count}"
            verdict = [False, f"{names} did not arrive within {timeout:g} s; start every one, or raise join_timeout"]
        for _, connection in arrived:
            with contextlib.suppress(OSError):
                _say(connection, {"verdict": verdict})
    _obey(verdict)
    return address


def _listen(bind: str, port: int) -> socket.socket:
    both = not bind and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in bind else socket.AF_INET
    try:
        return socket.create_server((bind, port), family=family, backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        raise Unavailable(
            f"cannot open the coordinator's port {port} ({error.strerror}); choose another port, "
            "and give process_id 0 to one process only"
        ) from None


def _fault(process: int, theirs: dict[str, Any], ours: dict[str, Any], present: list[int]) -> str | None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            return (
                f"the processes disagree on {name}: process 0 has {value}, but process {process} has "
                f"{theirs.get(name)}; it must be the same on every host"
            )
    if process in present:
        return f"two processes have process_id {process}; number them from 0 to {ours['num_processes'] - 1}"
    return None


def _obey(verdict: list | None) -> None:
    if verdict:
        raise (InvalidArgument if verdict[0] else Unavailable)(verdict[1])


def _say(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _hear(connection: socket.socket, timeout: float) -> Any:
    connection.settimeout(timeout)
    with connection.makefile("rb") as lines:
        return json.loads(lines.readline(_MAX_LINE))
