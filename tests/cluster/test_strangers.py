"""What a caller that has not said who it is can cost each of our ports."""

import contextlib
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.cluster import rollcall
from jaxllm.cluster.files import share
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.leader import CONTROL_BYTES, Leader
from jaxllm.cluster.messages import Attach, Offer, Read, Result
from jaxllm.cluster.rollcall import Arrival, reach_coordinator, roll_call
from jaxllm.mesh.net import handshake, lobby
from jaxllm.mesh.net.channel import STRANGER_BYTES, Channel, encode
from jaxllm.mesh.net.handshake import Challenge, Proof, connect

HOST, READ = "127.0.0.1", Read("model", "config.json", range(1))


@pytest.fixture
def leader(tmp_path, monkeypatch):
    """Starts one that serves a file, and returns its address."""
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 3600)  # so that no test passes by waiting

    def start():
        leader = Leader("worker {!r}")
        leader.shared["model"] = share(str(tmp_path))
        return HOST, leader.listen(HOST, 0, "secret").port

    return start


def is_served(address):
    with closing(connect(address, "secret", 60)) as channel:
        channel.send(READ)
        return channel.receive(Result).array.tobytes() == b"{"


def until_closed(connection):
    """All that the listener sends before it hangs up."""
    heard = b""
    connection.settimeout(60)
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(4096):
            heard += piece
    return heard


@pytest.mark.parametrize("message", [READ, Attach("a guess"), Offer("a", "a", 1.0)], ids=["file", "steps", "control"])
def test_every_kind_of_channel_needs_the_proof_first(leader, message):
    with closing(Channel(socket.create_connection(leader(), 60))) as channel:
        channel.send(channel.receive(Challenge))
        channel.send(message)
        assert until_closed(channel.socket) == b""


def test_idle_callers_give_way_to_a_worker(leader, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_WAITING", 4)
    monkeypatch.setattr(lobby, "GRACE_SECONDS", 0.05)
    address = leader()
    with closing(connect(address, "secret", 60)) as member, ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(12)]
        assert is_served(address)
        for connection in idle[:9]:
            until_closed(connection)
        for connection in idle[9:]:
            Channel(connection).receive(Challenge)
        assert select.select(idle[9:], [], [], 0)[0] == []  # still open
        member.send(READ)  # it had proved itself, so it was never in danger
        assert member.receive(Result).array.tobytes() == b"{"


def test_a_crowd_of_workers_only_queues(leader, monkeypatch):
    monkeypatch.setattr(lobby, "MAX_WAITING", 2)
    monkeypatch.setattr(lobby, "GRACE_SECONDS", 60)
    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(is_served, [leader()] * 24))


def test_a_trickle_of_bytes_buys_no_time(leader, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.2)
    frame, sent = encode(Proof(b"", "a" * 1000)), 0
    with closing(Channel(socket.create_connection(leader(), 60))) as channel:
        channel.receive(Challenge)
        while sent < len(frame) and not select.select([channel.socket], [], [], 0.02)[0]:
            sent += channel.socket.send(frame[sent : sent + 1])
        assert sent < len(frame) and until_closed(channel.socket) == b""


def test_a_large_message_is_refused_by_its_prefix(leader):
    address = leader()
    with closing(Channel(socket.create_connection(address, 60))) as stranger:
        stranger.receive(Challenge)
        stranger.send(struct.pack("<4sIQ", b"jxl3", 0, STRANGER_BYTES + 1))
        assert until_closed(stranger.socket) == b""
    with closing(connect(address, "secret")) as without_ticket:
        without_ticket.send(struct.pack("<4sIQ", b"jxl3", 0, CONTROL_BYTES + 1))
        assert until_closed(without_ticket.socket) == b""


def test_refusals_cannot_fill_the_log(leader, caplog):
    address = leader()
    for _ in range(3 * handshake.LOGGED_REFUSALS):
        with pytest.raises(InvalidArgument, match=f"cannot join {HOST} port {address[1]}: the cluster token is wrong"):
            connect(address, "a guess")
    assert caplog.text.count("refused 127.0.0.1") == handshake.LOGGED_REFUSALS


def test_idle_callers_do_not_hold_up_the_roll_call(monkeypatch):
    monkeypatch.setattr(rollcall, "_ARRIVAL_SECONDS", 3600)
    port = free_port()
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        first = pool.submit(roll_call, HOST, port, HOST, Arrival(0, 2, {}), 60)
        idle = [stack.enter_context(reach_coordinator(HOST, port, 60)) for _ in range(3)]
        assert roll_call(HOST, port, HOST, Arrival(1, 2, {}), 60) == first.result() == HOST
        assert list(map(until_closed, idle)) == [b""] * 3
