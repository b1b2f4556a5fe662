"""Whom a worker's child process blames."""

import queue
import time
from types import SimpleNamespace

import pytest

from jaxllm.base.errors import InvalidArgument, OutOfMemory, Unavailable
from jaxllm.cluster.child import _time_limit
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.messages import Failed, Unreachable, failure
from jaxllm.cluster.rollcall import Arrival, roll_call
from jaxllm.mesh import hosts


@pytest.mark.parametrize(("count", "culprit"), [(2, 1), (3, 0)])
def test_the_absent_process_is_blamed_or_the_one_that_none_reached(count, culprit):
    with pytest.raises(Unavailable) as caught:
        roll_call("127.0.0.1", free_port(), "127.0.0.1", Arrival(0, count, {}), 0.01)
    with pytest.raises(Unreachable) as wrapped:
        raise Unreachable from caught.value
    assert (failure(wrapped.value).culprit, failure(wrapped.value).unreachable) == (culprit, True)


def test_a_failure_that_all_hear_of_is_blamed_on_its_process(monkeypatch):
    monkeypatch.setattr(hosts.Hosts, "gather", lambda self, value: [None, [True, "no such folder"]])
    with pytest.raises(InvalidArgument, match="process 1 failed: no such folder") as caught:
        hosts.Hosts((0, 1)).together(lambda: None)
    assert failure(caught.value) == Failed("no such folder", invalid=True, culprit=1)
    assert failure(Unavailable("process 1 failed: or so a file's name says")).culprit is None


@pytest.mark.parametrize(
    ("own", "heard"), [(OutOfMemory, OutOfMemory), (InvalidArgument, InvalidArgument), (KeyError, Unavailable)]
)
def test_the_others_hear_what_kind_of_failure_it_was(monkeypatch, own, heard):
    def fail():
        raise own("why")

    sent = []
    monkeypatch.setattr(hosts.Hosts, "gather", lambda self, value: sent.append(value) or [None, sent[0]])
    with pytest.raises(own):
        hosts.Hosts((0, 1), 1).together(fail)
    with pytest.raises(heard, match="process 1 failed") as caught:
        hosts.Hosts((0, 1)).together(lambda: None)
    assert type(caught.value) is heard


def test_a_late_runner_reports_itself_unless_it_waits_for_another(monkeypatch):
    sent = queue.SimpleQueue()
    channel = SimpleNamespace(send=sent.put)
    with _time_limit(0.01, channel):
        assert "--load-timeout" in sent.get(timeout=60).reason
    slow = SimpleNamespace(gather=lambda data: time.sleep(1) or [data, data])
    monkeypatch.setattr(hosts.Hosts, "peers", slow)
    with _time_limit(0.5, channel):
        hosts.Hosts((0, 1)).gather(None)
    assert sent.empty()
