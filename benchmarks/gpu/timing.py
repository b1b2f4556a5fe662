"""How jaxllm and its peers are timed alike."""

import statistics
import time
from collections.abc import Callable

_RUNS, _ENOUGH_SECONDS = 3, 4


def median_seconds(run: Callable[[], float]) -> float:
    """Of what `run` returns. A slow one is not repeated, as it is steady and the card's time is short."""
    began, times = time.perf_counter(), [run()]
    while len(times) < _RUNS and time.perf_counter() - began < _ENOUGH_SECONDS:
        times.append(run())
    return statistics.median(times)
