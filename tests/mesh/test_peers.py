"""The connections between a mesh's processes, with threads for processes."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.mesh.net.handshake import connect
from jaxllm.mesh.net.peers import Culprit, Hello, Peers
from jaxllm.mesh.net.survey import survey


def on_all(group, action):
    with ThreadPoolExecutor(len(group)) as pool:
        return list(pool.map(action, group))


def met(processes, patience=60, token=""):
    group = [Peers(process, "127.0.0.1", patience, token) for process in processes]
    on_all(group, lambda peers: peers.meet({each.process: each.card for each in group}))
    return group


def with_a_mute(patience):
    """Processes 0 and 1, and the channels of a process 2 that has called them and says no more."""
    group = [Peers(process, "127.0.0.1", patience) for process in (0, 1)]
    channels = [connect((peers.card.host, peers.card.port), "", secret=peers.card.secret) for peers in group]
    for channel in channels:
        channel.send(Hello(2, "control"))
    on_all(group, lambda peers: peers.meet({0: group[0].card, 1: group[1].card, 2: None}))
    return group, channels


def test_values_arrive_in_order_whatever_their_size():
    def talk(peers):
        return [peers.gather(bytes([peers.process, turn]) * size) for turn, size in enumerate((0, 1, 3_000_000, 1))]

    for heard in on_all(met((0, 2, 5)), talk):
        for turn, size in enumerate((0, 1, 3_000_000, 1)):
            assert heard[turn] == {process: bytes([process, turn]) * size for process in (0, 2, 5)}


def test_a_slow_process_is_waited_for():
    def late(peers):
        time.sleep(2.5 * peers.process)
        return peers.gather(b"a"), peers.alarm.value

    assert on_all(met((0, 1), patience=1), late) == [({0: b"a", 1: b"a"}, 0)] * 2


@pytest.mark.parametrize(("fault", "reason"), [("ends", "it ended"), ("freezes", "it sent no heartbeat for 1 s")])
def test_a_lost_process_is_named_for_good(fault, reason):
    group, channels = with_a_mute(patience=1)
    for channel in channels if fault == "ends" else ():
        channel.close()

    def wait(peers):
        for _ in range(2):  # the value is too large for a frozen reader's buffers
            with pytest.raises(Unavailable, match=f"process 2 was lost: {reason}") as caught:
                peers.gather(bytes(20_000_000))
            assert caught.value.__cause__.process == 2

    on_all(group, wait)


def test_a_peer_that_hangs_up_after_a_loss_is_not_blamed():
    group, channels = with_a_mute(patience=60)
    threading.Timer(0.05, channels[0].close).start()
    while not group[0].culprit():
        pass
    assert "process 2 was lost" in str(group[0].lost(Culprit(1, "it closed its links")))
    assert "process 0 was lost: it closed" in str(group[1].lost(Culprit(0, "it closed its links")))


@pytest.mark.parametrize("known", ["nothing", "the card", "the token"])
def test_a_caller_must_know_both_the_card_and_the_token(known):
    first = Peers(0, "127.0.0.1", 60, "token")
    second = Peers(1, "127.0.0.1", 60, "token" if known == "the token" else "")
    with pytest.raises(Unavailable, match=r"process 0 was lost: it cannot be reached .* token is wrong"):
        second.meet({0: first.card if known == "the card" else replace(first.card, secret="a"), 1: second.card})
    with pytest.raises(InvalidArgument):
        connect((first.card.host, first.card.port), "")


def test_a_process_that_cannot_be_reached_is_named_by_both():
    first, second = (Peers(process, "127.0.0.1", 0.2) for process in (0, 1))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cards = {0: replace(first.card, port=closed.getsockname()[1]), 1: second.card}
        with pytest.raises(Unavailable, match=r"process 0 was lost: it cannot be reached at 127\.0\.0\.1 port"):
            second.meet(cards)
        with pytest.raises(Unavailable, match=r"process 1 was lost: it did not call 127\.0\.0\.1 within 0\.2 s"):
            first.meet(cards)


def test_a_survey_gives_both_ends_of_each_link_the_same_figures():
    processes = (0, 1, 2, 3, 7)
    found = dict(zip(processes, on_all(met(processes), lambda peers: survey(peers, processes)), strict=True))
    for process, links in found.items():
        assert links.keys() == set(processes) - {process}
        assert all(link == found[other][process] and link.latency > 0 for other, link in links.items())
