"""A request's penalties and biases, as the table that the sampler applies to its logits."""

import copy
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxllm.engine.sampling import Sampling
from jaxllm.engine.step import ADJUSTMENT


def bias_table(sampling: Sampling) -> np.ndarray:
    """In the order of the tokens. The choices of a request share one."""
    biases = sorted((sampling.logit_bias or {}).items())
    return np.array([(0, token, 1, max(bias, -1e30)) for token, bias in biases], ADJUSTMENT)


class Adjustments:
    def __init__(self, sampling: Sampling, biases: np.ndarray, prompt: Sequence[int]) -> None:
        self._sampling, self._biases = sampling, biases
        repeats = sampling.repetition_penalty != 1
        self.follow_output = repeats or bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._uncounted = prompt if repeats else ()  # until the request runs, since many may wait with long prompts
        self._counts: Counter[int] = Counter()  # how often each penalised token was generated; 0 for the prompt's
        self._unbiased = 0  # how many of those have no bias

    def size(self) -> int:
        """The length of `table()`, for less work."""
        prompt, self._uncounted = self._uncounted, ()
        for token in prompt:
            self._count(token, 0)
        return len(self._biases) + self._unbiased

    def generated(self, token: int) -> None:
        if self.follow_output:
            self._count(token, 1)

    def after(self, draft: Sequence[int]) -> "Adjustments":
        """As they would be once these tokens were generated. Call `size` first."""
        if not self.follow_output or not draft:
            return self
        twin = copy.copy(self)
        twin._counts = self._counts.copy()
        for token in draft:
            twin.generated(token)
        return twin

    def table(self, row: int) -> np.ndarray:
        options, counts, biased = self._sampling, self._counts, len(self._biases)
        table = np.zeros(self.size(), ADJUSTMENT)
        table[:biased] = self._biases
        table["row"] = row
        if counts:
            tokens, times = (np.fromiter(column, np.int32, len(counts)) for column in (counts, counts.values()))
            places = np.searchsorted(self._biases["token"], tokens)
            places[~np.isin(tokens, self._biases["token"])] = np.arange(biased, len(table))
            table["token"][places], table["shrink"][places] = tokens, options.repetition_penalty
            counted = times.astype(np.float32)
            table["add"][places] -= options.frequency_penalty * counted + options.presence_penalty * (times > 0)
        return table

    def _count(self, token: int, times: int) -> None:
        self._unbiased += token not in self._counts and token not in (self._sampling.logit_bias or ())
        self._counts[token] += times
