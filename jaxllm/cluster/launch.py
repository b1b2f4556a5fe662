"""Runs a command as several local processes that find each other as a cluster."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import IO

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import physical_cores
from jaxllm.cluster.proxy import direct_to

FAILURE_SECONDS = 5.0  # after one process fails, for the others to say why
GRACE_SECONDS = 10.0  # after they are told to stop, before they are killed
DRAIN_SECONDS = 120.0  # the same for SIGTERM, on which a server finishes its requests

_PR_SET_PDEATHSIG = 1
_printing = threading.Lock()


def launch(count: int, command: Sequence[str]) -> int:
    """Return the status of the first process that failed, or 0. A signal is passed on, and a second one kills."""
    address, processes, signals = f"127.0.0.1:{free_port()}", list[subprocess.Popen](), list[int]()

    def send(number: int) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # its group is gone
                os.killpg(process.pid, number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is obeyed
            signal.signal(number, lambda number, _: signals.append(number))
    # Each has a session of its own, so it hears Ctrl-C once, from here. A prompt on standard input goes to all.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    relays: list[threading.Thread] = []
    try:
        for index, cpus in enumerate(divide_cpus(count)):
            pin = partial(_prepare, cpus)
            environment = _environment(address, count, index)
            try:
                process = subprocess.Popen(command, env=environment, preexec_fn=pin, start_new_session=True, **pipes)  # type: ignore[call-overload]
            except OSError as error:
                raise InvalidArgument(f"cannot run {command[0]!r}: {error.strerror}") from None
            processes.append(process)
            label = f"[{index}] ".encode()
            for source, target in ((process.stdout, sys.stdout.buffer), (process.stderr, sys.stderr.buffer)):
                relays.append(threading.Thread(target=_relay, args=(source, target, label), daemon=True))
        for thread in (*relays, threading.Thread(target=_feed, args=(processes,), daemon=True)):
            thread.start()
        status, stop_at, kill_at = 0, float("inf"), float("inf")
        while True:
            codes, now = [process.poll() for process in processes], time.monotonic()
            if not status and (status := next(filter(None, codes), 0)):
                stop_at = now + FAILURE_SECONDS
            if None not in codes or now > kill_at or len(signals) > 1:
                break
            if kill_at == float("inf") and (signals or now > stop_at):
                send(signals[0] if signals else signal.SIGTERM)
                kill_at = now + (DRAIN_SECONDS if signals == [signal.SIGTERM] else GRACE_SECONDS)
            time.sleep(0.05)
    finally:
        send(signal.SIGKILL)
        ended = [process.wait() for process in processes]
    for thread in relays:
        thread.join(FAILURE_SECONDS)
    status = status or next(filter(None, ended), 0)
    return 128 - status if status < 0 else status


def _prepare(cpus: set[int]) -> None:
    die_with_parent()
    if cpus:
        os.sched_setaffinity(0, cpus)


def die_with_parent() -> None:
    """End when the parent does, even if it is killed. Only Linux can promise that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def divide_cpus(count: int) -> list[set[int]]:
    """Whole cores for each process, shared if there are too few. The sets are empty where nothing can be pinned."""
    if not hasattr(os, "sched_getaffinity"):
        return [set()] * count
    cores = physical_cores()
    starts = [index * len(cores) // count for index in range(count + 1)]
    return [set().union(*cores[starts[i] : max(starts[i + 1], starts[i] + 1)]) for i in range(count)]


def _environment(address: str, count: int, index: int) -> dict[str, str]:
    """Open MPI's variables, because a bare jax.distributed.initialize() reads no others that can be set here."""
    return os.environ | {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_ENABLE_PREEMPTION_SERVICE": "false",  # it swallows SIGTERM
        "OMPI_MCA_orte_hnp_uri": f"0.0;tcp://{address}",
        "OMPI_COMM_WORLD_SIZE": str(count),
        "OMPI_COMM_WORLD_RANK": str(index),
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(count),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(index),
        "PYTHONUNBUFFERED": "1",
        **direct_to(address.rpartition(":")[0], os.environ),
    }


def _relay(source: IO[bytes], target: IO[bytes], label: bytes) -> None:
    for line in source:
        with _printing, contextlib.suppress(OSError):  # read on, or the process would block
            target.write(label + line.removesuffix(b"\n") + b"\n")
            target.flush()


def _feed(processes: Sequence[subprocess.Popen]) -> None:
    pipes = [process.stdin for process in processes if process.stdin]
    with contextlib.suppress(OSError):
        while not os.isatty(0) and (data := os.read(0, 1 << 16)):
            for pipe in pipes:
                pipe.write(data)
                pipe.flush()
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.close()
