"""Whatever a peer sends is either understood, or refused by a JaxllmError that names the peer."""

import contextlib
import dataclasses
import queue
import socket
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxllm.base.errors import JaxllmError
from jaxllm.base.options import Options
from jaxllm.cluster import follower, messages
from jaxllm.cluster.files import open_shared, send_bytes, share
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.members import Member, assign
from jaxllm.cluster.messages import Failed, Hardware, Heartbeat, Offer, Read, Result, SharedFolder
from jaxllm.cluster.remote import RemoteRunner
from jaxllm.cluster.rollcall import Arrival, Verdict
from jaxllm.engine.engine import MeshLost
from jaxllm.engine.step import ARRAYS, SAMPLE, Compiled, Description, Limits, Output, Step
from jaxllm.mesh.net import handshake
from jaxllm.mesh.net.channel import MAX_BYTES, STRANGER_BYTES, BadMessage, Channel, Message, encode
from jaxllm.mesh.net.handshake import Challenge, Proof
from jaxllm.mesh.net.peers import Card, Hello, Value
from jaxllm.mesh.net.survey import Link
from jaxllm.mesh.pipes import Memory
from tests import tiny
from tests.configs import config_of

PEER = "127.0.0.1"
STEP = Step(
    0, 2, Output.SAMPLES, **{name: np.zeros((2,) * len(spec.axes), spec.dtype) for name, spec in ARRAYS.items()}
)
OFFER = Offer("a", "a", 600.0, Hardware("cpu", (10**9,), 1e9, 1e9), "a.example")
READ, CONTENT = Read("model", "config.json", range(2, 6)), b"0123456789"
CHALLENGE = Challenge(bytes(range(32)))
GOOD = [
    *(STEP, OFFER, READ, CHALLENGE, Proof(b"a", "1"), Arrival(1, 2, {"jaxllm": "1"}), Verdict(None, [1], 1.0)),
    *(Failed("a", culprit=1), Heartbeat(0.1, ("a",)), Result(np.zeros(2, SAMPLE)), messages.Order(("a",))),
    *(messages.Signalled(15), messages.Dismissed(Failed("a")), messages.Attach("a"), messages.FreePort(1)),
    *(messages.Compiling(True), messages.Inquiry(), messages.Following(1)),
    messages.Draft(STEP),
    messages.LoadAdapter(0, {"a": (np.ones((1, 2), np.float32), np.ones((2, 1), np.float32))}),
    *(messages.Collect(True), messages.Ready(Limits(1, 2, 3, 4), Description("1x1", "xla", "cpu", None))),
    *(
        messages.Surveyed({1: Link(0.1, 9.0)}),
        Link(0.1, 9.0),
        Card("a", 1, "a"),
        Hello(1, "a"),
        Value(b"a"),
        Memory("jaxllm-" + "0" * 32),
    ),
    messages.Build({"model": "a"}, {"model": SharedFolder("a", {"b": (1, 2)})}, "a:1", "a", 0, (1,), None, 1.0),
]
KINDS = tuple(map(type, GOOD))

DTYPES = ['"|O"', '"<U9"', '"V0"', '"i4,i4"', '"(99999999999,)i4"', "[]", "[[]]", '[["a","<i4",[-1]]]', '["<i4",[2]]']
EDGES = st.sampled_from([0, -1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 1e308, 5e-324, *map(str.encode, DTYPES)])
SCALARS = EDGES | st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text() | st.binary()
VALUES = SCALARS | st.lists(SCALARS, max_size=4) | st.dictionaries(st.text(max_size=4), SCALARS, max_size=2)
ANY_ARRAY = arrays.arrays(
    st.sampled_from(["u1", "<i4", ">i4", "<i8", "<f4", "<f8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
) | st.integers(0, 3).map(lambda count: np.zeros(count, SAMPLE))


def framed(header, rest=b"", claimed=None):
    body = header + bytes(-len(header) % 16) + rest
    return struct.pack("<4sIQ", b"jxl3", len(header), len(body) if claimed is None else claimed) + body


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def rewritten(message, change):
    """The frame of a message, after `change` has had its header."""
    frame = encode(message)
    (size,) = struct.unpack_from("<I", frame, 4)
    change(header := msgspec.msgpack.decode(frame[16 : 16 + size]))
    return framed(msgspec.msgpack.encode(header), frame[16 + size + -size % 16 :])


@st.composite
def one_value_changed(draw, *good):
    def change(header):
        parent, key = draw(st.sampled_from(list(places(header))))
        alike = {int: st.integers(-(2**63), 2**64 - 1), float: st.floats(), str: st.text()}.get(type(parent[key]))
        parent[key] = draw(VALUES if alike is None or draw(st.booleans()) else alike)

    return rewritten(draw(st.sampled_from(good)), change)


@st.composite
def bytes_changed(draw, *good):
    frame = encode(draw(st.sampled_from(good)))
    at, patch = draw(st.integers(0, len(frame))), draw(st.binary(max_size=8))
    return frame[:at] + (patch + frame[at + len(patch) :] if patch else b"")


def frames(*good):
    noise = st.binary() | st.builds(framed, st.binary(), st.binary(), st.none() | st.integers(0, 2**64 - 1))
    return one_value_changed(*good) | bytes_changed(*good) | noise


@contextlib.contextmanager
def hearing(data, max_bytes=MAX_BYTES):
    """A channel whose peer has sent `data` and no more, and the peer's own end."""
    with (
        socket.create_server((PEER, 0)) as server,
        socket.create_connection(server.getsockname(), 60) as theirs,
        server.accept()[0] as ours,
    ):
        ours.settimeout(60)
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        yield Channel(ours, max_bytes), Channel(theirs)


def test_every_message_has_a_seed():
    ours = {kind for kind in Message.__subclasses__() if kind.__module__.startswith("jaxllm")}
    assert {kind.__name__ for kind in ours - set(KINDS)} == {"_Array", "Hardware", "SharedFolder"}  # parts of others


@pytest.mark.parametrize("good", [GOOD, [STEP, Result(np.zeros(2, SAMPLE))]], ids=["any", "arrays"])
@given(st.data())
def test_a_frame(good, data):
    with hearing(data.draw(frames(*good))) as (channel, _):
        try:
            assert isinstance(channel.receive(*KINDS), KINDS)
        except JaxllmError as error:
            assert PEER in str(error) and len(str(error)) < 400 and str(error).isprintable()


@given(st.builds(framed, st.binary(), claimed=st.integers(1 << 20, MAX_BYTES)))
@example(framed(b"\x92\xa7Verdict\x81\xa7missing\xdd\xff\xff\xff\xff"))  # a list of four thousand million
@example(framed(b"\x92\xa5Order\x81\xa7tickets\x91\xdb\xff\xff\xff\xff"))  # and a string
@example(framed(b"\x92\xa5Order" + b"\x91" * 20_000))
@example(rewritten(Result(np.zeros(1)), lambda header: header[1]["array"].__setitem__(1, [2**31])))
def test_a_size_that_is_only_claimed_takes_no_memory(frame):
    with hearing(frame) as (channel, _):
        tracemalloc.start()
        try:
            with pytest.raises(JaxllmError, match=PEER):
                channel.receive(*KINDS)
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


HANDSHAKES = frames(CHALLENGE) | frames(Proof(bytes(32), "1")).map(encode(CHALLENGE).__add__)


@given(HANDSHAKES)
def test_a_listener_tells_a_stranger_nothing(data):
    with hearing(data, STRANGER_BYTES) as (channel, stranger):
        with pytest.raises(JaxllmError):
            handshake._shake_hands(channel, "secret", listening=True)
        channel.socket.shutdown(socket.SHUT_WR)
        stranger.receive(Challenge)
        with contextlib.suppress(ConnectionError):
            assert stranger.receive(Proof) == Proof(b"", "")


@given(HANDSHAKES)
def test_a_caller_takes_no_stranger_for_its_leader(data):
    with socket.create_server((PEER, 0)) as server, ThreadPoolExecutor() as pool:
        calling = pool.submit(handshake.connect, server.getsockname(), "secret")
        with server.accept()[0] as stranger, pytest.raises(JaxllmError, match=PEER):
            stranger.sendall(data)
            with contextlib.suppress(OSError):  # the caller has hung up already
                stranger.shutdown(socket.SHUT_WR)
            calling.result()


@settings(deadline=None)  # the first plan imports the models
@given(one_value_changed(OFFER), frames(Heartbeat(0.1, ("a",)), messages.Signalled(15)))
@example(encode(msgspec.structs.replace(OFFER, heartbeat_interval=float("nan"))), b"")
@example(encode(msgspec.structs.replace(OFFER, hardware=Hardware("cpu", (10**9,), 0.0, 1e9))), b"")
def test_a_leader_can_plan_with_any_worker_that_it_admits(offer, then):
    leader = Leader("worker {!r}")
    with hearing(offer + then) as (channel, _):
        try:
            leader._answer(channel)
        except JaxllmError as error:
            assert PEER in str(error)
    assert all(member["state"] == "offline" for member in leader.status())
    sound = Member("sound", "sound", OFFER, ends=(PEER, PEER))
    seats = assign(config_of(tiny.LLAMA), Options(), [sound, *leader._members.values()]).seats
    assert seats[-1].layers.stop == tiny.LLAMA["num_hidden_layers"]


@given(st.sampled_from(list(ARRAYS)), ANY_ARRAY)
def test_a_runner_gets_only_arrays_of_the_declared_kind(name, array):
    runner, proper = queue.SimpleQueue(), getattr(STEP, name)
    stand_in = type("Runner", (), {"submit": runner.put})
    with hearing(encode(dataclasses.replace(STEP, **{name: array}))) as (channel, _):
        if (array.dtype, array.ndim) == (proper.dtype, proper.ndim):
            follower._repeat_calls(stand_in, channel, print)
            np.testing.assert_array_equal(getattr(runner.get_nowait(), name), array, strict=True)
        else:
            with pytest.raises(BadMessage, match=f"{PEER}.* as its {name}"):
                follower._repeat_calls(stand_in, channel, print)
            assert runner.empty()


@given(st.sampled_from(Output), ANY_ARRAY)
@example(Output.SAMPLES, np.zeros(2, SAMPLE))
@example(Output.HIDDEN, np.zeros((2, 3), np.float32))
@example(Output.COMPILED, np.array([Compiled.READY], np.int32))
@example(Output.COMPILED, np.array([7], np.int32))
def test_the_engine_gets_only_a_result_that_answers_its_step(output, array):
    mesh = RemoteRunner([Member("a", "worker 'a'", OFFER)], None, 60)
    with hearing(b"") as (channel, _):
        mesh._channels[0] = channel
        mesh._heard.put((0, Result(array)))
        mesh.submit(dataclasses.replace(STEP, output=output))
        kinds = {Output.SAMPLES: (SAMPLE, 1, (2,)), Output.COMPILED: (np.int32, 1, (1,))}
        fits = (array.dtype, array.ndim, array.shape[:1]) == kinds.get(output, (np.float32, 2, (2,)))
        if fits and (output != Output.COMPILED or 0 <= array[0] <= 2):
            assert mesh.collect() is array
        else:
            with pytest.raises(MeshLost):
                mesh.collect()
            assert mesh.loss.reason.startswith("worker 'a' broke the protocol")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "config.json").write_bytes(CONTENT)
    (folder / "private").write_bytes(b"private")
    return share(str(folder))


SPANS = st.builds(range, st.integers(-2, 12), st.integers(-2, 12), st.sampled_from([1, 1, 2, -1]))
FILES = st.sampled_from(["config.json", "private", "./config.json", "../shared0/private", "", "\0"])


@given(frame=frames(READ) | st.builds(Read, st.just("model"), FILES, SPANS).map(encode))
def test_a_file_request_gets_the_bytes_that_it_names_or_none(shared, frame):
    with hearing(frame) as (channel, worker):
        try:
            read = channel.receive(Read)
        except JaxllmError as error:
            assert PEER in str(error)
            return
        send_bytes(channel, read, {"model": shared})
        if read.span and isinstance(reply := worker.receive(Result, Failed), Result):
            assert read.file == "config.json" and reply.array.tolist() == [CONTENT[index] for index in read.span]


PIECES = frames(Result(np.zeros(2, np.uint8)), Failed("a")) | ANY_ARRAY.map(Result).map(encode)


@given(replies=st.lists(PIECES, max_size=3))
@example(replies=[encode(Result(np.zeros(2, np.uint8)))] * 2)
@example(replies=[encode(Result(np.zeros(5, np.uint8)))])
def test_a_worker_keeps_only_the_bytes_that_it_asked_for(shared, replies):
    with hearing(b"".join(replies)) as (channel, _):
        folder = open_shared("model", msgspec.structs.replace(shared, name="elsewhere"), lambda: channel)
        try:
            pieces = list(folder.stream("config.json", READ.span))
        except JaxllmError as error:
            assert PEER in str(error)
        else:
            assert [offset + index for offset, piece in pieces for index in range(len(piece))] == list(READ.span)
