"""A request for text: which logits it needs, and what its tokens add up to."""

import math
import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import numpy as np

from jaxllm.base.abandon import check_abandoned
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.adjustments import Adjustments, bias_table
from jaxllm.engine.batch import Kind, MicroBatch
from jaxllm.engine.constraints.constraint import allows
from jaxllm.engine.constraints.masks import Masks
from jaxllm.engine.outputs import Chunk, Timing, Usage
from jaxllm.engine.pages import page_key, root_key
from jaxllm.engine.request import Request, not_finite
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.text.reply import ReplyReader
from jaxllm.text.stream import TextStream

MAX_DRAFT = 15  # tokens, which with the one before them fill a compiled step of 16
_MAX_FORCED = 256  # tokens that a grammar adds between two steps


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
        masks: Masks | None = None,
        reader: ReplyReader | None = None,
    ) -> None:
        super().__init__(kind, sampling.priority)
        self.tokens = prompt  # until its first token, it shares this list with the other choices
        self.cacheable = True  # whether its pages may enter the prefix cache
        self.cached_tokens = 0  # that came from there
        self.counted = True  # among the engine's prompts
        self.remembered = 0  # how many of its pages have been offered to it
        self._page_keys: list[bytes] = []
        self.sampling = sampling
        self.prompt_length = len(prompt)
        self.max_length = max_length  # of prompt and output together
        self._rope_length = max_length  # the most tokens that its keys are right for
        self.end_tokens = end_tokens
        self._text, self.reader = text, reader
        self._masks, self._constraint = masks, masks and masks.constraint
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
        self.adjustments = Adjustments(sampling, bias_table(sampling) if biases is None else biases, prompt)
        self._awaited_row = 0  # of the last step that samples for it
        self._first_token: float | None = None
        self._prompt_sent = False
        self.draft: list[int] = []  # that its last step checks
        self.lost_draft_steps = 0  # of the draft model, that it was in and that never ended
        self._drafted = self._accepted = self._reasoned = 0

    def resume(self, tokens: Sequence[int]) -> None:
        """Take the start of its answer, whose chunks the caller already has. Call it before setting the sink.

        All its state follows from its tokens, so they go the way of sampled ones. To the scheduler it is then like a
        request that was preempted.
        """
        self._scores_prompt = self._scores_prompt and not tokens
        for index, token in enumerate(tokens):
            check_abandoned()
            if self._masks and (mask := self._masks.at(index)) is not None and not allows(mask, token):
                raise _cannot_resume(index, token, "which the grammar or min_tokens forbids there")
            self._append(token, None)
            if self.done:
                raise _cannot_resume(index, token, "which ends the answer")
        self._first_token = None

    @property
    def _unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        start = self._first_scored + len(self._prompt_scores)
        return range(start, self.prompt_length - 1) if self._scores_prompt else range(0)

    @property
    def reusable(self) -> int:
        """How many leading positions need no logits, and so may come from the prefix cache."""
        return self._unscored.start if self._unscored else len(self.tokens) - 1

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._text.stopped if self._text else None

    @property
    def holds_lane(self) -> bool:
        """Whether its next step cannot be made until the last is collected, because of a draft or a grammar."""
        return bool(self.draft or (self._constraint and self.scheduled >= len(self.tokens)))

    @property
    def outgrown(self) -> bool:
        """Whether it has become too long for LongRoPE's short factors, so that all its keys must be computed again."""
        return len(self.tokens) > self._rope_length

    def choose_rope(self, short_length: int) -> None:
        if (long := 0 < short_length < len(self.tokens)) != self.long:
            self.long, self._page_keys = long, []
        self._rope_length = self.max_length if long or not short_length else short_length

    def forerunner(self) -> "Generation":
        """A request that only puts this one's tokens so far into an engine's prefix cache."""
        sampling = Sampling(max_tokens=0, cache_salt=self.sampling.cache_salt, priority=self.priority)
        ahead = Generation(self.kind, self.tokens.copy(), sampling, len(self.tokens), ())
        ahead.counted, ahead.adapter = False, self.adapter
        return ahead

    def page_keys(self, count: int) -> list[bytes]:
        """What the prefix cache calls its first `count` pages."""
        keys, adapter = self._page_keys, self.adapter.digest if self.adapter else b""
        while (page := len(keys)) < count:
            previous = keys[-1] if page else root_key(self.sampling.cache_salt, self.long, adapter)
            keys.append(page_key(previous, self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]))
        return keys[:count]

    def schedulable(self, runs_ahead: bool) -> int:
        """Every known token, and perhaps one that is not known yet.

        If the engine waited for each token before it scheduled the next step, the devices would idle meanwhile. So
        once all known tokens are scheduled, it also schedules the one that a step in flight will sample. The runner
        still has that step's samples, and `add_to` tells it which row to take. Penalties and grammars rule this
        out, as the next step's adjustments or mask depend on the token.

        The last token of the answer is never fed back, since nothing is sampled after it. The exception is a prompt
        of one token that is only echoed: it runs, because a request ends only by receiving a result.
        """
        known = len(self.tokens)
        if runs_ahead and self.scheduled == known and not (self.adjustments.follow_output or self._constraint):
            known += 1
        return min(known, max(self.max_length - 1, 1), self._rope_length)

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        """Most positions only fill the KV cache. Those that need logits each take one of the step's few rows.

        A position needs them to score the prompt's next token, or, if it is the last known one, to sample.
        """
        self.draft = []
        start, unscored, lengths = self.scheduled, self._unscored, batch.lengths
        free_rows = batch.limits.max_rows - lengths["rows"]
        if unscored:
            stop = min(stop, max(start, unscored.start) + free_rows)
        elif not free_rows:
            return
        adjusted = self.adjustments.size() if self._samples_at(stop) else 0
        if stop == start or lengths["adjustments"] + adjusted > batch.limits.max_adjustments:
            return
        tokens = self.tokens[start:stop] or [-1 - self._awaited_row]
        offset = lengths["tokens"] - start  # from a position to its place in the step
        scored = range(max(start, unscored.start), min(stop, unscored.stop))
        rows = [(offset + position, *self._settings, self.tokens[position + 1], 0) for position in scored]
        ends = [lengths["adjustments"]] * len(rows)
        masks: list[np.ndarray] = []
        if self._samples_at(stop):
            self._awaited_row = lengths["rows"] + len(rows)
            mask = self._masks.at(stop - self.prompt_length) if self._masks else None
            rows.append((offset + stop - 1, *self._settings, -1, _enter(mask, masks, batch)))
            ends.append(lengths["adjustments"] + adjusted)
        adjustments = self.adjustments.table(self._awaited_row) if adjusted else ()
        batch.add(self, stop, tokens=tokens, rows=rows, adjustments=adjustments, adjustment_starts=ends, masks=masks)

    def draft_room(self, adjustments: int) -> int:
        """The longest draft that fits its answer, RoPE, pages and so many more adjustments. A first token has none."""
        known = self.scheduled + 1
        stop = min(self.max_length - 1, self._rope_length, self.pages.reach)
        room = stop - known if known > self.prompt_length else 0
        most = self.adjustments.size() + MAX_DRAFT * self.adjustments.follow_output  # for one row
        return min(room, adjustments // most) if most else room

    def add_with_draft(self, batch: MicroBatch, draft: list[int]) -> None:
        """Add its last token and as much of a draft as its grammar allows, and sample after each of them."""
        masks = self._masks_along(draft)
        self.draft = draft[: len(masks) - 1]
        self._add_guess(batch, self.scheduled, self.draft, dict(enumerate(masks)), self._settings)

    def ask_for_draft(self, batch: MicroBatch, start: int, draft: list[int]) -> None:
        """For the draft model: add its tokens from `start` and the draft so far, and sample one, with a logprob."""
        mask = None
        with suppress(InvalidArgument):  # which its own step will meet again, and fail by
            mask = dict(enumerate(self._masks_along(draft))).get(len(draft))
        self._add_guess(batch, start, draft, {len(draft): mask}, (*self._settings[:-1], 0))

    def _masks_along(self, draft: list[int]) -> Sequence[np.ndarray | None]:
        generated = len(self.tokens) - self.prompt_length
        return self._masks.along(generated, draft) if self._masks else [None] * (len(draft) + 1)

    def _add_guess(
        self, batch: MicroBatch, start: int, draft: list[int], counts: dict[int, np.ndarray | None], settings: tuple
    ) -> None:
        """There is a row after each of these `counts` of drafted tokens, with that count's mask.

        Its penalties take those tokens as generated.
        """
        lengths = batch.lengths
        last = lengths["tokens"] + len(self.tokens) - 1 - start  # the place of its last token in the step
        masks: list[np.ndarray] = []
        rows = [(last + count, *settings, -1, _enter(mask, masks, batch)) for count, mask in counts.items()]
        ends, adjustments = [lengths["adjustments"]] * len(rows), np.zeros(0)
        if self.adjustments.size() or self.adjustments.follow_output:
            tables = [self.adjustments.after(draft[:n]).table(row) for row, n in enumerate(counts, lengths["rows"])]
            ends, adjustments = [*accumulate(map(len, tables), initial=ends[0])][1:], np.concatenate(tables)
        entries = {"rows": rows, "adjustments": adjustments, "adjustment_starts": ends, "masks": masks}
        tokens = self.tokens[start:] + draft[max(start - len(self.tokens), 0) :]
        batch.add(self, start + len(tokens), start, tokens=tokens, **entries)

    def _samples_at(self, stop: int) -> bool:
        return len(self.tokens) <= stop < self.max_length

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        if self.draft:
            return self._verify(output)
        sampled = self._samples_at(stop)
        for row, logprob in enumerate(output["logprob"].tolist(), stop - len(output)):
            if math.isnan(logprob):
                raise not_finite("logits", row)
        self._prompt_scores.extend(self._score(sample) for sample in output[: len(output) - sampled])
        if sampled:
            self._append(int(output[-1]["token"]), output[-1])
            self._append_forced()
        elif self.max_length == self.prompt_length and stop >= self.max_length - 1:
            self._emit(self._text.finish() if self._text and self.sampling.echo else "", [], [], "length")

    def _verify(self, samples: np.ndarray) -> None:
        """Take samples up to the first that is not the drafted token. The rest followed a wrong one, and mean nothing.

        The keys and values of the rejected tokens stay in its pages, past its end, until later steps overwrite them.
        """
        draft, self.draft = self.draft, []
        self._drafted += len(draft)
        for sample, drafted in zip(samples, [*draft, None], strict=True):
            if math.isnan(sample["logprob"]):
                raise not_finite("logits", len(self.tokens) - 1)
            accepted = (token := int(sample["token"])) == drafted
            self._accepted += accepted
            self._append(token, sample)
            if self.done or not accepted:
                break
        self.scheduled = len(self.tokens) - 1
        self._append_forced()

    def _append_forced(self) -> None:
        """Tokens that the grammar leaves no choice of need no logits. The next step reads them as it would a prompt."""
        if self._constraint and self._logprobs < 0:
            for _ in range(_MAX_FORCED):
                if self.done or (token := self._constraint.forced()) is None:
                    break
                self._append(token, None)

    def _score(self, sample: np.void) -> tuple[float, dict[int, float]]:
        count = self._logprobs
        top = zip(sample["top_ids"][:count].tolist(), sample["top_logprobs"][:count].tolist(), strict=True)
        return float(sample["logprob"]), {token: logprob for token, logprob in top if token >= 0}

    def _append(self, token: int, sample: np.void | None) -> None:
        if len(self.tokens) == self.prompt_length:
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        self.adjustments.generated(token)
        reason = "stop" if token in self.end_tokens else None
        in_step = not (self._text and self._text.holding)  # the reader has had the text of all earlier tokens
        text = self._text.push(token) if self._text and not reason else ""
        if self._constraint and not reason:
            self._constraint.accept(token)
            if self.reader and self._constraint.answering and in_step:
                self.reader.leave_thought()
            reason = "stop" if self._constraint.complete else None
        if not reason and len(self.tokens) == self.max_length:
            reason = "length"
        if self._text and reason and not self._text.stopped:
            text += self._text.finish()
        if self._text and self._text.stopped:
            reason = "stop"
        self._emit(text, [token], [self._score(sample)] if sample is not None and self._logprobs >= 0 else [], reason)

    def _emit(self, text: str, ids: list[int], scores: list[tuple[float, dict]], reason: str | None) -> None:
        now, generated = time.monotonic(), len(self.tokens) - self.prompt_length
        if reader := self.reader:
            text, reasoning, calls = reader.push(text, final=bool(reason))
            self._reasoned = generated if reasoning else self._reasoned
            reason = "tool_calls" if reader.finished or (reader.called and reason == "stop") else reason
            chunk = Chunk(text, ids, finish_reason=reason, reasoning=reasoning or None, tool_calls=calls)
        else:
            chunk = Chunk(text, ids, finish_reason=reason)
        if self._logprobs >= 0:
            chunk = replace(chunk, logprobs=[s[0] for s in scores], top_logprobs=[s[1] for s in scores])
        if self._first_token is None:
            self._first_token = now
        if not self._prompt_sent:
            self._prompt_sent = True
            chunk = replace(chunk, text=self.echo + text, prompt_token_ids=self.tokens[: self.prompt_length])
            if self._scores_prompt:
                scores = self._prompt_scores
                chunk = replace(
                    chunk, prompt_logprobs=[s[0] for s in scores], prompt_top_logprobs=[s[1] for s in scores]
                )
        if reason:
            self.done = True
            counts = generated, self._drafted, self._accepted, self._reasoned
            usage = Usage(self.prompt_length, min(self.cached_tokens, self.prompt_length), *counts)
            timing = Timing(*(moment - self.arrived for moment in (self.started or now, self._first_token, now)))
            chunk = replace(chunk, usage=usage, timing=timing)
        self.sink(chunk)


def _cannot_resume(index: int, token: int, why: str) -> InvalidArgument:
    return InvalidArgument(
        f"resume.token_ids[{index}] is {token}, {why}; send the tokens of an unfinished answer to the same request",
        param="resume.token_ids",
    )


def _enter(mask: np.ndarray | None, masks: list[np.ndarray], batch: MicroBatch) -> int:
    """Add a row's mask to those of its piece, and return the number that the row knows it by."""
    if mask is None:
        return 0
    masks.append(mask)
    return batch.lengths["masks"] + len(masks)
