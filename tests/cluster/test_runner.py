"""Whom a runner blames."""

import queue
import time
from types import SimpleNamespace

import pytest

from jaxllm.base.errors import Unavailable
from jaxllm.cluster.launch import free_port
from jaxllm.cluster.relay import failure
from jaxllm.cluster.rollcall import roll_call
from jaxllm.cluster.runner import _blame, _time_limit
from jaxllm.mesh import hosts


@pytest.mark.parametrize(("count", "culprit"), [(2, 1), (3, 0)])
def test_the_absent_process_is_blamed_or_the_one_that_none_reached(count, culprit):
    with pytest.raises(Unavailable) as caught:
        roll_call("127.0.0.1", free_port(), "127.0.0.1", 0, {"num_processes": count}, 0.01)
    assert _blame(failure(caught.value)).culprit == culprit


def test_a_late_runner_reports_itself_unless_it_waits_for_another(monkeypatch):
    sent = queue.SimpleQueue()
    channel = SimpleNamespace(send=sent.put)
    with _time_limit(0.01, channel):
        assert "--load-timeout" in sent.get(timeout=60).reason
    monkeypatch.setattr(hosts, "_exchanger", lambda processes: lambda block: time.sleep(1) or [block, block])
    with _time_limit(0.5, channel):
        hosts.Hosts((0, 1)).gather(None)
    assert sent.empty()
