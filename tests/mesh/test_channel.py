import dataclasses
import pickle
import queue
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import msgspec
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.cluster.messages import Collect, Order, Result
from jaxllm.engine.step import ADJUSTMENT, ROW, SAMPLE, Output, Step
from jaxllm.mesh.net import handshake
from jaxllm.mesh.net.channel import Channel, encode
from jaxllm.mesh.net.handshake import Challenge, Listener, Proof, connect
from tests.serve.servers import until

STEP = Step(
    first_layer=1,
    stop_layer=4,
    output=Output.SAMPLES,
    tokens=np.array([5, -1, 7], np.int32),
    positions=np.arange(6, dtype=np.int32)[::2],
    starts=np.array([0, 3], np.int32),
    page_tables=np.arange(6, dtype=np.int32).reshape(2, 3).T,
    rows=np.array([(2, 2**32 - 1, 3, 0.5, 4, 0.9, 0.1, -1, -1, 1)], ROW),
    adjustments=np.empty(0, ADJUSTMENT),
    masks=np.array([[-1, 5]], np.int32),
    adjustment_starts=np.zeros(2, np.int32),
    hidden=np.empty((0, 0), np.float32),
)
NESTED = np.dtype([("a", "?"), ("b", [("c", "<i2", (2, 3))])])
HIDDEN = np.random.default_rng(0).standard_normal((4096, 512), np.float32)


@pytest.fixture(scope="module")
def echo():
    """The address of a listener that sends messages back, and the errors that it met."""
    errors = queue.SimpleQueue()

    def answer(channel):
        try:
            channel.send(channel.receive(Step, Result, Order))
        except OSError as error:
            errors.put(error)

    listener = Listener("127.0.0.1", 0, "secret", answer)
    return (listener.host, listener.port), errors


@pytest.mark.parametrize(
    "message",
    [
        STEP,
        dataclasses.replace(STEP, output=Output.GRADIENT, hidden=HIDDEN),
        Result(np.ones(3, SAMPLE)),
        Result(np.ones((), np.float16)),
        Result(np.ones((2, 0, 3), NESTED)),
        Order(),
    ],
)
def test_a_message_arrives_as_it_was_sent(echo, message):
    with closing(connect(echo[0], "secret")) as channel:
        channel.send(message)
        back = channel.receive(type(message))
    for name, value in (vars(message) if isinstance(message, Step) else msgspec.structs.asdict(message)).items():
        assert type(getattr(back, name)) is type(value)
        np.testing.assert_array_equal(getattr(back, name), value, strict=True)


def framed(header, arrays=b""):
    header = header if isinstance(header, bytes) else msgspec.msgpack.encode(header)
    body = header + bytes(-len(header) % 16) + arrays
    return struct.pack("<4sIQ", b"jxl3", len(header), len(body)) + body


def result(dtype=b'"<f4"', shape=(4,), offset=0):
    return framed(["Result", {"array": [dtype, shape, offset]}], bytes(16))


def test_a_frame_made_by_hand_is_read(echo):
    with closing(connect(echo[0], "secret")) as channel:
        channel.send(result())
        assert channel.receive(Result).array.tolist() == [0] * 4


@pytest.mark.parametrize("dtype", [object, "U3", ml_dtypes.bfloat16, [("a", "<i4"), ("b", object)]])
def test_an_array_that_would_be_refused_is_not_sent(dtype):
    with pytest.raises(ValueError, match="an array must hold numbers"):
        encode(Result(np.zeros(2, dtype)))


REFUSED = {
    "class": encode(Collect(True)),
    "field": encode(Order(5)),
    "no field": framed(["Result", {}]),
    "extra field": framed(["Order", {"tickets": [], "more": 1}]),
    "short array": result(shape=[1000]),
    "huge array": result(shape=[2**62, 2**62]),
    "negative shape": result(shape=[-1]),
    "offset": result(offset=8),
    "objects": result(b'"|O"', [2]),
    "objects in a record": result(b'[["a", "|O"]]', [2]),
    "text": result(b'"<U1"'),
    "no dtype": result(b'"a float"'),
    "half a record": result(b'[["a"]]'),
    "pickle": framed(pickle.dumps(STEP)),
    "size": struct.pack("<4sIQ", b"jxl3", 0, 2**60),
    "http": b"GET / HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("frame", REFUSED.values(), ids=REFUSED)
def test_anything_else_is_refused(echo, frame):
    with closing(connect(echo[0], "secret")) as channel:
        channel.send(frame)
        assert "the other side" in str(echo[1].get(timeout=60))


def test_a_wrong_token_is_refused_and_both_sides_say_so(echo, caplog):
    with pytest.raises(InvalidArgument, match="cluster token is wrong"):
        connect(echo[0], "another")
    until(lambda: "refused 127.0.0.1: the cluster token is wrong" in caplog.text)


def test_a_caller_without_the_token_gets_no_proof(echo):
    with closing(Channel(socket.create_connection(echo[0], 60))) as channel:
        channel.send(channel.receive(Challenge))
        channel.send(Proof(b"a guess", ""))
        assert channel.receive(Proof) == Proof(b"", "")
        with pytest.raises(ConnectionError, match="closed"):
            channel.receive(Proof)


def test_another_version_is_refused_and_both_sides_say_so(echo, monkeypatch, caplog):
    versions = ["jaxllm 1", "jaxllm 2"]
    monkeypatch.setattr(handshake, "_version", versions.pop)
    with pytest.raises(InvalidArgument, match=r"version 'jaxllm \d', and this one 'jaxllm \d'"):
        connect(echo[0], "secret")
    until(lambda: "refused 127.0.0.1: the other side runs version" in caplog.text)


def test_a_leader_with_an_older_framing_is_another_version():
    with socket.create_server(("127.0.0.1", 0)) as old, ThreadPoolExecutor() as pool:
        calling = pool.submit(connect, old.getsockname(), "secret")
        with old.accept()[0] as connection, pytest.raises(InvalidArgument, match="another version of jaxllm"):
            connection.sendall(struct.pack("<4sIQ", b"jxl2", 0, 0))
            calling.result()


def test_a_silent_caller_holds_nobody_up(echo):
    with socket.create_connection(echo[0]), closing(connect(echo[0], "secret")) as channel:
        channel.send(Order(("a",)))
        assert channel.receive(Order) == Order(("a",))


def test_a_port_in_use_is_named(echo):
    with pytest.raises(Unavailable, match=f"port {echo[0][1]}: Address already in use"):
        Listener(*echo[0], "secret", print)
