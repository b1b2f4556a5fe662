import dataclasses
import pickle
import queue
import socket
import struct
from contextlib import closing

import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.cluster import handshake
from jaxllm.cluster.channel import encode
from jaxllm.cluster.handshake import Listener, connect
from jaxllm.cluster.messages import Collect, Order, Result
from jaxllm.engine.step import ADJUSTMENT, ROW, SAMPLE, Output, Step

STEP = Step(
    tokens=np.array([5, -1, 7], np.int32),
    positions=np.arange(6, dtype=np.int32)[::2],
    starts=np.array([0, 3], np.int32),
    pages=np.arange(6, dtype=np.int32).reshape(2, 3).T,
    rows=np.array([(2, 2**32 - 1, 3, 0.5, 4, 0.9, 0.1, -1, -1)], ROW),
    adjustments=np.empty(0, ADJUSTMENT),
    layers=range(1, 4),
)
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
    [STEP, dataclasses.replace(STEP, output=Output.GRADIENT, hidden=HIDDEN), Result(np.ones(3, SAMPLE)), Order(None)],
)
def test_a_message_arrives_as_it_was_sent(echo, message):
    with closing(connect(echo[0], "secret")) as channel:
        channel.send(message)
        back = channel.receive(type(message))
    for name, value in vars(message).items():
        assert type(getattr(back, name)) is type(value)
        np.testing.assert_array_equal(getattr(back, name), value, strict=True)


def framed(text):
    return struct.pack("<4sIQ", b"jxl1", len(text), len(text)) + text


@pytest.mark.parametrize(
    "frame",
    [
        encode(Collect()),
        encode(Order(5)),
        framed(b'["Result", [[4, [1000], 0]]]'),
        framed(b'["Order", []]'),
        framed(pickle.dumps(STEP)),
        struct.pack("<4sIQ", b"jxl1", 0, 2**60),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=["class", "field", "short array", "no field", "pickle", "size", "http"],
)
def test_anything_else_is_refused(echo, frame):
    with closing(connect(echo[0], "secret")) as channel:
        channel.send(frame)
        assert "the other side" in str(echo[1].get(timeout=60))


def test_a_wrong_token_is_refused(echo):
    with pytest.raises(InvalidArgument, match="cluster token is wrong"):
        connect(echo[0], "another")


def test_another_version_is_refused(echo, monkeypatch):
    versions = ["jaxllm 1", "jaxllm 2"]
    monkeypatch.setattr(handshake, "_version", versions.pop)
    with pytest.raises(InvalidArgument, match=r"version 'jaxllm \d', and this one 'jaxllm \d'"):
        connect(echo[0], "secret")


def test_a_silent_caller_holds_nobody_up(echo):
    with socket.create_connection(echo[0]), closing(connect(echo[0], "secret")) as channel:
        channel.send(Order("a"))
        assert channel.receive(Order) == Order("a")


def test_a_port_in_use_is_named(echo):
    with pytest.raises(Unavailable, match=f"port {echo[0][1]}: Address already in use"):
        Listener(*echo[0], "secret", print)
