"""What a step costs by its width, the number of its tokens, as measured on the steps that run anyway."""

import math
from collections import deque

import numpy as np

# The width at which arithmetic takes as long as reading the weights. It is only where the estimates begin.
CPU_BALANCE, ACCELERATOR_BALANCE = 8, 128

_MEMORY = 10  # about how many of the latest comparisons an estimate reflects
_MAX_SURPRISE = 0.5  # as a logarithm. A step that was interrupted must not count for much
_FORGETTING = 0.003  # for each step, so that a width which once seemed dear is tried again
_SAMPLES = 5


class StepCosts:
    """A machine's speed drifts, and a step slows as its context grows, so widths are compared on neighbouring steps.

    The estimate is the rise in a step's time, as a logarithm, for each further token.
    """

    def __init__(self, widest: int, balance: float) -> None:
        self._prior = np.diff(np.log1p(np.arange(widest + 1) / balance))
        self._rises = self._prior.copy()  # entry w is from width w to w + 1
        self._compared = np.zeros(widest)  # how often each was
        self._sizes: set[int] = set()
        self._last: tuple[int, int, float] | None = None
        self._levels: deque[float] = deque(maxlen=_SAMPLES)  # the latest steps' seconds, scaled to a width of 0

    def relative(self, width: int, more: int) -> np.ndarray:
        """The times of steps with 0 to `more` further tokens, as multiples of the first."""
        return np.exp(np.cumsum(np.append(0, self._rises[width : width + more])))

    def seconds(self, width: int) -> float | None:
        """None until enough steps were timed."""
        return min(self._levels) * math.exp(self._rises[:width].sum()) if len(self._levels) == _SAMPLES else None

    def record(self, sequences: int, width: int, seconds: float) -> None:
        if (size := (width - 1).bit_length()) not in self._sizes:  # a script's first step of a size also compiles
            self._sizes.add(size)
            return
        last, self._last = self._last, (sequences, width, seconds)
        self._rises += _FORGETTING * (self._prior - self._rises)
        if last and last[0] == sequences and last[1] != width:
            (_, narrow, quick), (_, wide, slow) = sorted((last, self._last))
            rises = self._rises[narrow:wide]
            surprise = min(max(math.log(slow / quick) - rises.sum(), -_MAX_SURPRISE), _MAX_SURPRISE)
            self._compared[narrow:wide] += 1
            shares = 1 / np.minimum(self._compared[narrow:wide] + 1, _MEMORY) / (wide - narrow)
            np.maximum(rises + shares * surprise, 0, out=rises)
        self._levels.append(seconds / math.exp(self._rises[:width].sum()))

    def forget_seconds(self) -> None:
        self._levels.clear()
