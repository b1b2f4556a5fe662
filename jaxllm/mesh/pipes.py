"""Opens the pipes between CPU devices that `kernels/native/src/links.cc` moves bytes through.

A pipe is a socket that stays open. Between two devices of one host its bytes go through shared memory instead.
Those that go through the socket are encrypted if the channel that opened it was.
"""

import contextlib
import ctypes
import itertools
import os
import secrets
import socket
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

from jax.sharding import Mesh
from msgspec import Meta

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.host import is_loopback
from jaxllm.kernels.native import libcrypto, library
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.net.channel import Channel, Message
from jaxllm.mesh.net.peers import Culprit

SHARED_FOLDER = "/dev/shm"

_NO_ALARM = ctypes.c_int(0)
_KEEPALIVE_SECONDS = 60  # firewalls forget a connection that is idle for minutes
_numbers = itertools.count()


class Memory(Message, frozen=True):
    """Offers a file of shared memory, or accepts it. None declines."""

    name: Annotated[str, Meta(pattern=r"\Ajaxllm-[0-9a-f]{32}\Z")] | None


class Pipes:
    """Those of this process's devices. Devices are numbered in the order of the mesh."""

    def __init__(self, mesh: Mesh, hosts: Hosts, pairs: Iterable[tuple[int, int]]) -> None:
        """Every process calls it with the same `pairs` of devices."""
        self.number = next(_numbers)  # by which a program finds them
        self.owners = [device.process_index for device in mesh.devices.flat]
        self._own = [index for index, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]
        self._hosts, sockets = hosts, dict[tuple[int, int], Channel]()
        self.close = weakref.finalize(self, _close, self.number, self._own)  # also if loading fails
        self.close.atexit = False  # a runner has to close them, after its steps in flight
        alarm = ctypes.byref(hosts.peers.alarm if hosts.count > 1 else _NO_ALARM)
        for device in self._own:
            library.load().jaxllm_links_open(self.number, device, mesh.size, alarm)
        for first, second in sorted(pairs):
            if first in self._own and second in self._own:
                self._join_within(first, second)
            elif first in self._own:
                sockets |= self._join_across(first, second)
            elif second in self._own:
                sockets |= self._join_across(second, first)
        hosts.together(lambda: self._encrypt(sockets))
        self.over_network = any(hosts.gather(bool(sockets)))

    def _join_within(self, first: int, second: int) -> None:
        with _new_memory() as (_, memory):
            for (device, other), end in zip(((first, second), (second, first)), socket.socketpair(), strict=True):
                self._attach(device, other, end, memory)

    def _join_across(self, device: int, other: int) -> dict[tuple[int, int], Channel]:
        """Returns the channel, by its devices, if the bytes will go through its socket."""
        peers, process = self._hosts.peers, self.owners[other]
        channel = peers.open(process, f"devices {min(device, other)} and {max(device, other)}")
        try:
            with (_offer_memory if device < other else _accept_memory)(channel) as memory:
                channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if hasattr(socket, "TCP_KEEPIDLE"):
                    channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
                self._attach(device, other, channel.socket, memory)
        except OSError as error:
            raise peers.lost(Culprit(process, str(error)))  # noqa: B904 - it has its cause
        return {(device, other): channel} if memory is None else {}

    def _encrypt(self, sockets: Mapping[tuple[int, int], Channel]) -> None:
        for (device, other), channel in sockets.items():
            if (keys := channel.link_keys) and not library.load().jaxllm_links_encrypt(
                self.number, device, other, libcrypto.functions(), *keys
            ):
                raise InvalidArgument(
                    "OpenSSL refuses AES-256-GCM, which the native links need with a cluster token; "
                    "allow it in OpenSSL's configuration, or use links='xla', which is not encrypted"
                )

    def _attach(self, device: int, other: int, end: socket.socket, memory: int | None) -> None:
        file = -1 if memory is None else memory
        if code := library.load().jaxllm_links_attach(self.number, device, other, end.detach(), file):
            raise Unavailable(f"cannot map memory for the links: {os.strerror(code)}; free some, or use links='xla'")


def _close(number: int, devices: list[int]) -> None:
    for device in devices:
        library.load().jaxllm_links_close(number, device)


@contextlib.contextmanager
def _new_memory() -> Iterator[tuple[str, int] | tuple[None, None]]:
    """A file's name and descriptor, if there is room. Its mappings outlast the block, and nothing else does."""
    name = f"jaxllm-{secrets.token_hex(16)}"
    with contextlib.ExitStack() as stack:
        try:
            file = os.open(os.path.join(SHARED_FOLDER, name), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            stack.callback(os.close, file)
            stack.callback(os.unlink, os.path.join(SHARED_FOLDER, name))
            os.posix_fallocate(file, 0, library.load().jaxllm_shared_bytes())  # or a full folder is a SIGBUS later
        except OSError:
            yield None, None
        else:
            yield name, file


@contextlib.contextmanager
def _offer_memory(channel: Channel) -> Iterator[int | None]:
    """Only to a process at our own address: one in another network namespace stands for another host."""
    near = channel.socket.getsockname()[0] == channel.socket.getpeername()[0] or is_loopback(channel.peer)
    with _new_memory() if near else contextlib.nullcontext((None, None)) as (name, file):
        channel.send(Memory(name))
        yield file if channel.receive(Memory).name else None


@contextlib.contextmanager
def _accept_memory(channel: Channel) -> Iterator[int | None]:
    name, file = channel.receive(Memory).name, None
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # it is another user's, or in another container
            if name:
                stack.callback(os.close, opened := os.open(os.path.join(SHARED_FOLDER, name), os.O_RDWR))
                file = opened if os.fstat(opened).st_size == library.load().jaxllm_shared_bytes() else None
        channel.send(Memory(None if file is None else name))
        yield file
