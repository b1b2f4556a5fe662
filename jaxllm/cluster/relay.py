"""Repeats an engine's calls on a runner in another process."""

import time
from collections.abc import Callable

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.cluster.channel import Channel, encode
from jaxllm.cluster.messages import Collect, Failed, Result
from jaxllm.engine.step import Runner, Step

COLLECT = encode(Collect())


def follow(runner: Runner, channel: Channel, reply: bool, timed: Callable[[float], None] | None = None) -> None:
    """Do as the channel says, until it closes. `timed` hears the seconds that each step kept this process busy."""
    busy = 0.0
    while True:
        try:
            message = channel.receive(Step, Collect)
        except OSError:
            return
        began = time.perf_counter()
        if isinstance(message, Step):
            runner.submit(message)
            busy += time.perf_counter() - began
            continue
        result = runner.collect()
        if reply:
            channel.send(Result(result))
        if timed:
            timed(busy + time.perf_counter() - began)
        busy = 0.0


def failure(error: Exception) -> Failed:
    text = str(error) if isinstance(error, JaxllmError) else f"{type(error).__name__}: {error}"
    return Failed(text, isinstance(error, InvalidArgument))
