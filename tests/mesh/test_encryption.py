"""What a relay between the two ends of a channel can read and change."""

import queue
import signal
import socket
import threading
from contextlib import closing
from multiprocessing.connection import wait

import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.cluster.files import open_shared, share
from jaxllm.cluster.leader import Leader
from jaxllm.cluster.messages import Attach, Result
from jaxllm.mesh.net.channel import RECORD_BYTES, BadMessage, Channel, Disconnected, encode
from jaxllm.mesh.net.cipher import RECORDS_PER_KEY, TAG_BYTES
from jaxllm.mesh.net.handshake import Challenge, Listener, connect
from tests.mesh.relay import Relay, flip

TEXT = "a prompt that is private"
FIRST, SECOND = (encode(Attach(f"{TEXT} {number}")) for number in range(2))
HEAD = 16 + TAG_BYTES  # the record of a prefix
SIZE = len(FIRST) + 2 * TAG_BYTES  # on the wire


@pytest.fixture
def port(request):
    """Starts a listener. Returns a relay to it, and the listener's ends of its channels."""

    def start(token="secret"):
        ends = queue.SimpleQueue()
        relay = Relay(Listener("127.0.0.1", 0, token, lambda channel: ends.put(channel.moved())).port)
        request.addfinalizer(relay.close)
        return relay, ends

    return start


@pytest.fixture
def pair(port, request):
    """Opens a channel. Returns the relay, the caller's end and the listener's."""

    def start(token="secret"):
        relay, ends = port(token)
        caller, listener = connect(relay.address, token), ends.get(timeout=60)
        for end in (caller, listener):
            request.addfinalizer(end.close)
        return relay, caller, listener

    return start


@pytest.mark.parametrize("token", ["secret", ""])
def test_messages_are_hidden_if_there_is_a_token(pair, token):
    relay, caller, listener = pair(token)
    for sender, receiver in ((caller, listener), (listener, caller)):
        sender.send(Attach(TEXT))
        assert receiver.receive(Attach) == Attach(TEXT)
    assert [TEXT.encode() in stream for stream in relay.streams[0]] == [not token] * 2
    assert not relay.saw(b"secret")


@pytest.mark.parametrize("token", ["secret", ""])
def test_a_models_bytes_are_hidden_if_there_is_a_token(token, tmp_path):
    (tmp_path / "config.json").write_bytes(content := TEXT.encode() * 100_000)
    leader = Leader("worker {!r}")
    shared = leader.shared["model"] = share(str(tmp_path))
    elsewhere = type(shared)("elsewhere", shared.files)
    with closing(Relay(leader.listen("127.0.0.1", 0, token).port)) as relay:
        folder = open_shared("model", elsewhere, lambda: connect(relay.address, token))
        assert b"".join(piece for _, piece in folder.stream("config.json", range(len(content)))) == content
    assert relay.saw(TEXT.encode()) == (not token)


def test_one_frame_never_looks_the_same_twice(pair):
    records = []
    for relay, caller, listener in (pair(), pair()):
        for sender, receiver, stream in zip((caller, listener), (listener, caller), relay.streams[0], strict=True):
            for _ in range(2):
                sender.send(FIRST)
                receiver.receive(Attach)
                records.append(bytes(stream[HEAD - SIZE : -TAG_BYTES]))
        assert caller.link_keys == listener.link_keys[::-1] and len(set(caller.link_keys)) == 2
    assert len(set(records)) == 8


@pytest.mark.parametrize("body", [RECORD_BYTES - 16, RECORD_BYTES, RECORD_BYTES + 16, 33 * RECORD_BYTES + 16])
def test_a_message_may_end_anywhere_in_a_record(pair, body):
    _, caller, listener = pair()
    header = len(encode(Result(np.zeros(1 << 20, np.uint8)))) - (1 << 20) - 16
    frame = encode(Result(array := np.random.default_rng(0).integers(0, 256, body - header, np.uint8)))
    assert len(frame) == 16 + body
    threading.Thread(target=lambda: (caller.send(frame), caller.send(Attach("a")))).start()
    np.testing.assert_array_equal(listener.receive(Result).array, array)
    assert listener.receive(Attach) == Attach("a")


def test_a_channel_outlasts_its_first_key(pair):
    _, caller, listener = pair()
    for number in range(RECORDS_PER_KEY + 1):
        caller.send(Attach(str(number)))
        assert listener.receive(Attach) == Attach(str(number))


def test_a_message_that_waits_shows_on_the_socket(pair):
    relay, caller, listener = pair()
    relay.change_next(2 * SIZE, bytes)  # so that both arrive at once
    caller.send(FIRST)
    caller.send(SECOND)
    for _ in range(2):
        assert wait([listener.socket], 60)
        listener.receive(Attach)
    assert not wait([listener.socket], 0)


CHANGES = {  # of two messages; and how many still arrive
    "prefix": (flip(8), 0),
    "prefix's tag": (flip(HEAD - 1), 0),
    "body": (flip(HEAD + 20), 0),
    "last tag": (flip(2 * SIZE - 1), 1),
    "replayed": (lambda data: data[:SIZE] * 2, 1),
    "reordered": (lambda data: data[SIZE:] + data[:SIZE], 0),
    "dropped": (lambda data: data[SIZE:], 0),
    "another's body": (lambda data: data[:HEAD] + data[SIZE + HEAD :], 0),
    "a byte less": (lambda data: data[:HEAD] + data[HEAD + 1 :], 0),
    "clear text": (lambda data: FIRST, 0),
}


@pytest.mark.parametrize(("change", "good"), CHANGES.values(), ids=CHANGES)
def test_a_change_ends_the_channel(pair, change, good):
    relay, caller, listener = pair()
    relay.change_next(2 * SIZE, change)
    caller.send(FIRST)
    caller.send(SECOND)
    for _ in range(good):
        assert listener.receive(Attach) == Attach(f"{TEXT} 0")
    with pytest.raises(BadMessage, match=r"127\.0\.0\.1\) sent a record that is not authentic"):
        listener.receive(Attach)
    for end in (listener, caller):
        with pytest.raises(Disconnected, match="lost the connection"):
            end.receive(Attach)


def test_a_cut_record_is_a_lost_connection(pair):
    relay, caller, listener = pair()
    relay.change_next(SIZE, lambda data: data[:-1])
    caller.send(FIRST)
    caller.close()
    with pytest.raises(Disconnected, match="it was closed"):
        listener.receive(Attach)


def test_a_record_cannot_be_sent_back(pair):
    relay, caller, listener = pair()
    listener.send(FIRST)
    caller.receive(Attach)
    caller.socket.sendall(relay.streams[0][1][-SIZE:])
    with pytest.raises(BadMessage, match="not authentic"):
        listener.receive(Attach)


def test_a_recorded_handshake_opens_nothing(port):
    relay, ends = port()
    with closing(connect(relay.address, "secret")), closing(ends.get(timeout=60)):
        recording = bytes(relay.streams[0][0])
    with socket.create_connection(relay.address, 60) as again:
        again.sendall(recording)
        while again.recv(4096):
            pass
    assert ends.empty()


def test_a_changed_key_fails_the_proof(port):
    relay, _ = port()
    frame = encode(Challenge(key := bytes(range(32))))
    relay.change_next(len(frame), flip(frame.index(key) + 5))
    with pytest.raises(InvalidArgument, match="token is wrong"):
        connect(relay.address, "secret")


def test_a_weak_key_gets_no_answer(port):
    with closing(Channel(socket.create_connection(port()[0].address, 60))) as channel:
        channel.receive(Challenge)
        channel.send(Challenge(bytes(32)))
        assert channel.socket.recv(1) == b""


@pytest.mark.parametrize(("ours", "theirs"), [("secret", ""), ("", "secret")])
def test_a_token_on_one_side_is_no_clear_channel(port, ours, theirs):
    with pytest.raises(InvalidArgument, match="token is wrong"):
        connect(port(theirs)[0].address, ours)


@pytest.mark.parametrize("token", ["secret", ""])
def test_a_signal_handler_may_send_in_the_middle_of_a_message(pair, token):
    _, caller, listener = pair(token)
    large, heard, handled = np.arange(8 << 20, dtype=np.int32), queue.SimpleQueue(), threading.Event()

    def listen():
        wait([listener.socket], 60)  # the send has begun, and is too large to end before this side reads
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        handled.wait(60)
        heard.put((listener.receive(Result), listener.receive(Attach)))

    before = signal.signal(signal.SIGUSR1, lambda *_: (caller.send(Attach("a")), handled.set()))
    try:
        threading.Thread(target=listen).start()
        caller.send(Result(large))
    finally:
        signal.signal(signal.SIGUSR1, before)
    result, order = heard.get(timeout=60)
    assert np.array_equal(result.array, large) and order == Attach("a")
