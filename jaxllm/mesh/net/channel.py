"""Typed messages over TCP.

A frame is a fixed prefix, a MessagePack header, and the raw bytes of the message's arrays. The header holds the name
of the message's class and its fields, where an array appears as its dtype, its shape and the offset of its bytes. So
arrays of any size are used where they were read.

The receiver names the classes that it expects, and msgspec checks each field against its annotation.

An encrypted frame is a record for the prefix, and then the rest in records of a fixed size. So no size is believed
before it is authentic, and the receiver reads nothing of the next frame.
"""

import contextlib
import copy
import functools
import math
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any, Self, get_origin

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from jaxllm.base.errors import Unavailable
from jaxllm.mesh.net.cipher import TAG_BYTES, Cipher

MAX_BYTES = 1 << 34  # of a message
STRANGER_BYTES = 4096  # of a message from a side that has not proved who it is
RECORD_BYTES = 1 << 18  # few enough to stay in a core's cache between the cipher and the socket

Natural = Annotated[int, msgspec.Meta(ge=0)]

_PREFIX = struct.Struct("<4sIQ")  # the magic, the bytes of the header, and the bytes of the header and the arrays
_MAGIC = b"jxl3"  # the digit is the version of the framing
_ALIGNMENT = 16
_ROOM_BYTES = _PREFIX.size + RECORD_BYTES + 2 * TAG_BYTES
_FIRST_BYTES = 16 * RECORD_BYTES  # are set aside on a prefix's word; beyond them, a buffer grows with what has come
_HEADER = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of the cluster's own messages. A dataclass, such as `Step`, can be sent too."""


class Disconnected(Unavailable, ConnectionError):
    """The channel has ended."""


class BadMessage(Disconnected):
    """The other side sent what it should not have, so the channel is of no more use."""


class OtherFraming(BadMessage):
    """The other side is a version of jaxllm whose messages this one cannot read."""


class _Array(Message, frozen=True, array_like=True):
    dtype: Annotated[bytes, msgspec.Meta(max_length=4096)]
    shape: Annotated[tuple[Natural, ...], msgspec.Meta(max_length=32)]
    offset: Natural


class Channel:
    """Any thread may send or close, and one may receive. Every failure is an OSError that names the other side."""

    def __init__(self, connection: socket.socket, max_bytes: int = MAX_BYTES) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.max_bytes = max_bytes
        self.peer: str = connection.getpeername()[0].removeprefix("::ffff:")
        self.link_keys: tuple[bytes, bytes] | None = None  # to send and to receive, for code that takes the socket over
        self._deadline: float | None = None
        self._sending = threading.RLock()  # a signal handler may send
        self._outbox, self._writing = deque[bytes](), False
        self._sealer: Cipher | None = None
        self._opener: Cipher | None = None

    def encrypt(self, keys: tuple[bytes, bytes], link_keys: tuple[bytes, bytes]) -> None:
        """From now on. Each pair is a key to send and a key to receive."""
        self._sealer, self._opener = map(Cipher, keys)
        self._outgoing, self._incoming = (np.empty(_ROOM_BYTES, np.uint8).data for _ in range(2))
        self.link_keys = link_keys

    def send(self, message: Any) -> None:
        """Send a message, or the frame that `encode` made of one.

        A signal handler that has interrupted a send leaves its frame to that call, which keeps the records in order.
        """
        frame = message if isinstance(message, bytes) else encode(message)
        with self._sending:
            self._outbox.append(frame)
            while self._outbox and not self._writing:
                try:
                    self._writing = True
                    if self._outbox:  # unless a handler has just emptied it
                        self._write(self._outbox.popleft())
                except OSError as error:
                    raise self._lost(error) from None
                finally:
                    self._writing = False

    def receive(self, *expected: type) -> Any:
        magic, header_size, size = _PREFIX.unpack(self._read(_PREFIX.size))
        if magic != _MAGIC and magic[:3] == _MAGIC[:3]:
            raise OtherFraming(f"the other side ({self.peer}) runs another version of jaxllm")
        if magic != _MAGIC or header_size > size:
            raise self.refuse("something other than jaxllm's cluster protocol")
        if size > self.max_bytes:
            raise self.refuse(f"a message of {size} bytes, where the limit is {self.max_bytes}")
        body = self._read(size)
        restore = functools.partial(_restore, body[header_size + _padding(header_size) :])
        try:
            name, fields = _HEADER.decode(body[:header_size])
            kind = {kind.__name__: kind for kind in expected}[name]
            return msgspec.msgpack.decode(fields, type=kind, dec_hook=restore)
        except (msgspec.DecodeError, ValueError, LookupError, OverflowError, RecursionError) as error:
            raise self.refuse(f"an unexpected message ({str(error)!r:.200})") from None

    def refuse(self, what: str) -> BadMessage:
        return BadMessage(f"the other side ({self.peer}) sent {what}")

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """One time limit for all that the block receives. A socket's own would start again with every byte."""
        self._deadline = time.monotonic() + seconds
        self.socket.settimeout(seconds)
        try:
            yield
        finally:
            self._deadline = None
        self.socket.settimeout(seconds)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the threads that are blocked on it
        self.socket.close()

    def moved(self) -> Self:
        """The same channel, which stays open when this one's socket is closed. Use only the new one."""
        channel = copy.copy(self)
        channel.socket = self.socket.dup()
        return channel

    def _write(self, frame: bytes) -> None:
        if not self._sealer:
            return self.socket.sendall(frame)
        data, room = memoryview(frame), self._outgoing
        used = self._sealer.seal(data[: _PREFIX.size], room)  # it leaves with the next record, in one packet
        for start in range(_PREFIX.size, len(data), RECORD_BYTES):
            used += self._sealer.seal(data[start : start + RECORD_BYTES], room[used:])
            self.socket.sendall(room[:used])
            used = 0
        if used:
            self.socket.sendall(room[:used])

    def _read(self, size: int) -> memoryview:
        buffer, filled = np.empty(min(size, _FIRST_BYTES), np.uint8), 0
        while filled < size:
            if filled == len(buffer):
                buffer.resize(min(size, 2 * filled), refcheck=False)
            stop = min(filled + RECORD_BYTES, size) if self._opener else len(buffer)
            if self._opener:
                self._fill(record := self._incoming[: stop - filled + TAG_BYTES])
                if not self._opener.open(record, buffer.data[filled:stop]):
                    self.close()
                    raise self.refuse("a record that is not authentic: it was changed, replayed or reordered")
            else:
                self._fill(buffer.data[filled:])
            filled = stop
        return buffer.data

    def _fill(self, room: memoryview) -> None:
        try:
            while room:
                if self._deadline is not None:
                    if (left := self._deadline - time.monotonic()) <= 0:
                        raise TimeoutError("timed out")
                    self.socket.settimeout(left)
                if not (count := self.socket.recv_into(room)):
                    raise ConnectionError("it was closed")
                room = room[count:]
        except OSError as error:
            raise self._lost(error) from None

    def _lost(self, error: OSError) -> OSError:
        kind = TimeoutError if isinstance(error, TimeoutError) else Disconnected
        return kind(f"lost the connection to {self.peer}: {error.strerror or error}")


def listen(host: str, port: int) -> socket.socket:
    """A name is taken at its IPv4 address, if it has one. "::" is every interface of both families."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=address[0] == "::")


def encode(message: Any) -> bytes:
    arrays: list[bytes] = []

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            offset = sum(map(len, arrays))
            arrays.extend((value.tobytes(), bytes(_padding(value.nbytes))))
            return _Array(_describe_dtype(value.dtype), value.shape, offset)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, range):
            return value.start, value.stop, value.step
        raise TypeError(f"a {type(value).__name__} cannot be sent to another host")

    header = msgspec.msgpack.encode((type(message).__name__, message), enc_hook=describe)
    body = (header, bytes(_padding(len(header))), *arrays)
    return b"".join((_PREFIX.pack(_MAGIC, len(header), sum(map(len, body))), *body))


def _restore(arrays: memoryview, kind: type, value: Any) -> Any:
    """msgspec calls this for the types that it does not know."""
    if kind is range:
        return range(*value)
    if (get_origin(kind) or kind) is np.ndarray:
        array = msgspec.convert(value, _Array)
        return np.frombuffer(arrays, _read_dtype(array.dtype), math.prod(array.shape), array.offset).reshape(
            array.shape
        )
    raise TypeError(f"a {kind} cannot come from another host")


@functools.cache
def _describe_dtype(dtype: np.dtype) -> bytes:
    """As a .npy file describes it, in JSON."""
    description = msgspec.json.encode(dtype_to_descr(dtype))
    _read_dtype(description)  # so that the sender hears of a dtype that would be refused
    return description


@functools.lru_cache(maxsize=64)
def _read_dtype(description: bytes) -> np.dtype:
    try:
        dtype = descr_to_dtype(msgspec.json.decode(description))
    except (TypeError, SyntaxError, AssertionError) as error:  # NumPy's ways to say that it is malformed
        raise ValueError(f"{description!r} is not a dtype") from error
    if not _is_numeric(dtype):
        raise ValueError(f"an array must hold numbers or records of numbers, not {dtype}")
    return dtype


def _is_numeric(dtype: np.dtype) -> bool:
    return all(_is_numeric(dtype[name].base) for name in dtype.names) if dtype.names else dtype.kind in "biuf"


def _padding(size: int) -> int:
    return -size % _ALIGNMENT
