"""A member's side of its two channels to the leader.

`exchange_heartbeats` runs on the main thread, and takes orders whatever the devices are doing. An order holds tickets,
with which `follow` opens a second channel, loads a runner, and repeats the engine's calls on it. A worker runs each
`follow` in a child process, which it can kill and replace; a process of a fixed mesh runs it on a thread.
"""

import contextlib
import logging
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait

from jaxllm.base.errors import JaxllmError
from jaxllm.cluster.messages import (
    MISSED_HEARTBEATS,
    Attach,
    Collect,
    Dismissed,
    Draft,
    Heartbeat,
    LoadAdapter,
    Order,
    Ready,
    Result,
    check_step,
    failure,
)
from jaxllm.engine.step import Runner, Step
from jaxllm.mesh.hosts import with_public_urls
from jaxllm.mesh.net.channel import BadMessage, Channel

log = logging.getLogger(__name__)

_CALLS = Step, Collect, Draft, LoadAdapter
_REPORT_DELAY = 0.5  # seconds; if a failure comes from another member's death, the leader should hear of that first


def exchange_heartbeats(
    channel: Channel,
    interval: float,
    obey: Callable[[Order], Heartbeat],
    sentinels: Callable[[], list[int]] = list,
) -> Dismissed:
    """Raises OSError when the leader is lost: TimeoutError if it fell silent.

    `obey` gets the latest order, again and again. Without blocking, it sees to it that `follow` runs
    once for each ticket, and says how that goes. `sentinels` are file descriptors that wake it when there is news.
    """
    silence, order, ended = MISSED_HEARTBEATS * interval, Order(), tuple[str, ...]()
    heard = due = time.monotonic()
    while True:
        if (beat := obey(order)).ended != ended or time.monotonic() >= due:
            channel.send(beat)
            ended, due = beat.ended, time.monotonic() + interval
        if channel.socket in wait([channel.socket, *sentinels()], max(min(due, heard + silence) - time.monotonic(), 0)):
            if isinstance(message := channel.receive(Order, Dismissed), Dismissed):
                return message
            order, heard = message, time.monotonic()
        elif time.monotonic() - heard >= silence:
            raise TimeoutError("it has stopped answering")


def follow(
    connect: Callable[[], Channel],
    ticket: str,
    load: Callable[[Channel], Runner],
    timed: Callable[[float], None] = lambda seconds: None,
) -> None:
    """Take the ticket's place in a mesh, and return when that has ended. A failure is reported to the leader.

    `timed` hears the seconds that each step kept this process busy.
    """
    with (
        contextlib.suppress(OSError),
        contextlib.closing(connect()) as channel,
    ):  # `exchange_heartbeats` notices a lost leader
        channel.socket.settimeout(None)
        channel.send(Attach(ticket, os.getpid()))
        try:
            runner = load(channel)
            channel.send(Ready(runner.limits, runner.description))
            _repeat_calls(runner, channel, timed)
        except Exception as error:
            time.sleep(_REPORT_DELAY)
            trace = "" if isinstance(error, JaxllmError) else f"\n{traceback.format_exc().rstrip()}"
            log.error("the runner failed: %s", with_public_urls(f"{error}{trace}"))
            channel.send(failure(error))
            while True:  # until the leader closes the channel, which tells that it has read the report
                channel.receive(*_CALLS)


def _repeat_calls(runner: Runner, channel: Channel, timed: Callable[[float], None]) -> None:
    busy = 0.0
    while True:
        try:
            message = channel.receive(*_CALLS)
        except BadMessage:
            raise
        except OSError:
            return
        if isinstance(message, Draft):
            check_step(channel, message.step)
            channel.send(Result(runner.draft(message.step)))
            continue
        if isinstance(message, LoadAdapter):
            runner.load_adapter(message.slot, message.factors)
            continue
        began = time.perf_counter()
        if isinstance(message, Step):
            check_step(channel, message)
            runner.submit(message)
            busy += time.perf_counter() - began
            continue
        result = runner.collect()
        if message.reply:
            channel.send(Result(result))
        timed(busy + time.perf_counter() - began)
        busy = 0.0
