"""A request for text: which logits it needs, and what its tokens add up to."""

import math
import secrets
import time
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from jaxllm.engine.adjustments import Adjustments, bias_table
from jaxllm.engine.batch import Kind, MicroBatch
from jaxllm.engine.outputs import Chunk, Timing, Usage
from jaxllm.engine.pages import page_key, salt_key
from jaxllm.engine.request import Request, not_finite
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.text.stream import TextStream


class Generation(Request):
    """Its sink gets a Chunk for each token."""

    def __init__(
        self,
        kind: Kind,
        prompt: list[int],
        sampling: Sampling,
        max_length: int,
        end_tokens: Collection[int],
        text: TextStream | None = None,
        echo: str = "",
        unscored: int = 0,  # how many of the prompt's first scores are not wanted
        biases: np.ndarray | None = None,  # `bias_table(sampling)`, if it is at hand
    ) -> None:
        super().__init__(kind, sampling.priority)
        self.tokens = prompt  # until its first token, it shares this list with the other choices
        self.cacheable = True  # whether its pages may enter the prefix cache
        self.cached_tokens = 0  # that came from there
        self.remembered = 0  # how many of its pages have been offered to it
        self._page_keys: list[bytes] = []
        self.sampling = sampling
        self.prompt_length = len(prompt)
        self.max_length = max_length  # of prompt and output together
        self.end_tokens = end_tokens
        self._text = text
        self.echo = echo
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        self._settings = (
            *(seed % 2**32, seed >> 32),
            *(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, self._logprobs),
        )
        self._scores_prompt = sampling.echo and sampling.logprobs is not None
        self._first_scored = unscored
        self._prompt_scores: list[tuple[float, dict[int, float]]] = []
        self._adjustments = Adjustments(sampling, bias_table(sampling) if biases is None else biases, prompt)
        self._awaited_row = 0  # of the last step that samples for it
        self._first_token: float | None = None

    @property
    def _unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        start = self._first_scored + len(self._prompt_scores)
        return range(start, self.prompt_length - 1) if self._scores_prompt else range(0)

    @property
    def reusable(self) -> int:
        """How many leading positions need no logits, and so may come from the prefix cache."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    def page_keys(self, count: int) -> list[bytes]:
        """What the prefix cache calls its first `count` pages."""
        keys = self._page_keys
        while (page := len(keys)) < count:
            previous = keys[-1] if page else salt_key(self.sampling.cache_salt)
            keys.append(page_key(previous, self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]))
        return keys[:count]

    def schedulable(self, runs_ahead: bool) -> int:
        """Every known token, and perhaps one that is not known yet.

        If the engine waited for each token before it scheduled the next step, the devices would idle meanwhile. So
        once all known tokens are scheduled, it also schedules the one that a step in flight will sample. The runner
        still has that step's samples, and `add_to` tells it which row to take. Penalties rule this out, as the next
        step's adjustments depend on the token.

        The last token of the answer is never fed back, since nothing is sampled after it. The exception is a prompt
        of one token that is only echoed: it runs, because a request ends only by receiving a result.
        """
        known = len(self.tokens)
        if runs_ahead and self.scheduled == known and not self._adjustments.follow_output:
            known += 1
        return min(known, max(self.max_length - 1, 1))

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        """Most positions only fill the KV cache. Those that need logits each take one of the step's few rows.

        A position needs them to score the prompt's next token, or, if it is the last known one, to sample.
        """
        start, unscored, lengths = self.scheduled, self._unscored, batch.lengths
        free_rows = batch.limits.max_rows - lengths["rows"]
        if unscored:
            stop = min(stop, max(start, unscored.start) + free_rows)
        elif not free_rows:
            return
        adjusted = self._adjustments.size() if self._samples_at(stop) else 0
        if stop == start or lengths["adjustments"] + adjusted > batch.limits.max_adjustments:
            return
        tokens = self.tokens[start:stop] or [-1 - self._awaited_row]
        offset = lengths["tokens"] - start  # from a position to its place in the step
        scored = range(max(start, unscored.start), min(stop, unscored.stop))
        rows = [(offset + position, *self._settings, self.tokens[position + 1]) for position in scored]
        ends = [lengths["adjustments"]] * len(rows)
        if self._samples_at(stop):
            self._awaited_row = lengths["rows"] + len(rows)
            rows.append((offset + stop - 1, *self._settings, -1))
            ends.append(lengths["adjustments"] + adjusted)
        adjustments = self._adjustments.table(self._awaited_row) if adjusted else ()
        batch.add(self, stop, tokens=tokens, rows=rows, adjustments=adjustments, adjustment_starts=ends)

    def _samples_at(self, stop: int) -> bool:
        return len(self.tokens) <= stop < self.max_length

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        sampled = self._samples_at(stop)
        for row, logprob in enumerate(output["logprob"].tolist(), stop - len(output)):
            if math.isnan(logprob):
                raise not_finite("logits", row)
        self._prompt_scores.extend(self._score(sample) for sample in output[: len(output) - sampled])
        if sampled:
            self._append(output[-1])
        elif self.max_length == self.prompt_length and stop >= self.max_length - 1:
            self._emit(self._text.finish() if self._text and self.sampling.echo else "", [], [], "length")

    def _score(self, sample: np.void) -> tuple[float, dict[int, float]]:
        count = self._logprobs
        top = zip(sample["top_ids"][:count].tolist(), sample["top_logprobs"][:count].tolist(), strict=True)
        return float(sample["logprob"]), {token: logprob for token, logprob in top if token >= 0}

    def _append(self, sample: np.void) -> None:
        token = int(sample["token"])
        if len(self.tokens) == self.prompt_length:
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        self._adjustments.generated(token)
        reason = "stop" if token in self.end_tokens else None
        text = self._text.push(token) if self._text and not reason else ""
        if not reason and len(self.tokens) == self.max_length:
            reason = "length"
        if self._text and reason and not self._text.stopped:
            text += self._text.finish()
        if self._text and self._text.stopped:
            reason = "stop"
        self._emit(text, [token], [self._score(sample)] if self._logprobs >= 0 else [], reason)

    def _emit(self, text: str, ids: list[int], scores: list[tuple[float, dict]], reason: str | None) -> None:
        now = time.monotonic()
        chunk = Chunk(text, ids, finish_reason=reason)
        if self._logprobs >= 0:
            chunk = replace(chunk, logprobs=[s[0] for s in scores], top_logprobs=[s[1] for s in scores])
        if self._first_token is None:
            self._first_token = now
            chunk = replace(chunk, text=self.echo + text, prompt_token_ids=self.tokens[: self.prompt_length])
            if self._scores_prompt:
                scores = self._prompt_scores
                chunk = replace(
                    chunk, prompt_logprobs=[s[0] for s in scores], prompt_top_logprobs=[s[1] for s in scores]
                )
        if reason:
            self.done = True
            usage = Usage(self.prompt_length, self.cached_tokens, len(self.tokens) - self.prompt_length)
            timing = Timing(*(moment - self.arrived for moment in (self.started or now, self._first_token, now)))
            chunk = replace(chunk, usage=usage, timing=timing)
        self.sink(chunk)
