"""Times two sides in turn, so that a machine whose speed drifts treats both alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """Of the first side's figure to the second's: the median over the pairs, and its range."""

    median: float
    low: float
    high: float
    first: float  # each side's own median
    second: float

    @classmethod
    def of(cls, firsts: Sequence[float], seconds: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(firsts, seconds, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios), *map(statistics.median, (firsts, seconds)))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"


def alternate(first: Callable[[], float], second: Callable[[], float], pairs: int) -> Ratio:
    """Each callable returns one measurement. The sides take turns to go first."""
    return Ratio.of(*in_turn({"first": first, "second": second}, pairs).values())


def in_turn(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each side's measurement in each round. Every other round runs them backwards."""
    results = {name: [] for name in sides}
    for turn in range(rounds):
        for name in sides if turn % 2 else reversed(list(sides)):
            results[name].append(sides[name]())
    return results


def rate(work: Callable[[], object], amount: int) -> Callable[[], float]:
    """A measurement of `amount` over the seconds that `work` takes."""

    def measure() -> float:
        time.sleep(0.05)  # for the other side's threads to stop spinning
        start = time.perf_counter()
        work()
        return amount / (time.perf_counter() - start)

    return measure
