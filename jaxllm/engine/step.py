"""What passes between the engine, which decides, and a runner, which computes."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain
from typing import Any, Literal, Protocol

import numpy as np

from jaxllm.engine.sampling import MAX_BIASES, MAX_LOGPROBS

PAGE_SIZE = 16

# An adapter's float32 A [rank, columns] and B [rows, rank], by the name of the tensor to which it adds B @ A.
Factors = dict[str, tuple[np.ndarray, np.ndarray]]

# A token whose logits are needed. The fields are all four bytes wide, so a runner can move a table as int32.
ROW = np.dtype(
    [
        ("index", "<i4"),  # into the step's tokens
        ("seed_low", "<u4"),
        ("seed_high", "<u4"),
        ("temperature", "<f4"),
        ("top_k", "<i4"),
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("logprobs", "<i4"),  # how many of the likeliest to report; -1 for no log-probabilities at all
        ("target", "<i4"),  # a token to score in place of sampling one, or -1
        ("mask", "<i4"),  # which of the step's masks limits its choice, counted from 1; 0 for none
    ]
)
# A penalty or bias: the logit is divided by `shrink` if positive and multiplied if not, then `add` is added.
ADJUSTMENT = np.dtype([("row", "<i4"), ("token", "<i4"), ("shrink", "<f4"), ("add", "<f4")])
# `logprob` is NaN if any of the row's logits is not finite, whether log-probabilities were asked for or not.
SAMPLE = np.dtype(
    [("token", "<i4"), ("logprob", "<f4"), ("top_ids", "<i4", MAX_LOGPROBS), ("top_logprobs", "<f4", MAX_LOGPROBS)]
)


class Output(enum.IntEnum):
    SAMPLES = 0  # a SAMPLE for each row
    HIDDEN = 1  # float32 [tokens, width]
    LOGITS = 2  # float32 [tokens, vocab]
    GRADIENT = 3  # float32 [tokens, width], for one whole sequence whose `hidden` is x and grad side by side
    # Computes nothing, and has the GRADIENT of so many tokens compiled in the background. int32 [1]: a Compiled.
    COMPILED = 4
    FINAL = 5  # float32 [tokens, embedding size]: the hidden states after the final norm


class Compiled(enum.IntEnum):
    NOT_YET = 0
    READY = 1
    FAILED = 2
    TOO_LARGE = 3  # for the free memory


@dataclass(frozen=True)
class ArraySpec:
    """One of a Step's arrays. Its axes name the sizes that a runner pads it to."""

    dtype: np.dtype
    axes: tuple[str, ...]
    bounds: bool = False  # it has where each entry of its axis starts and the last one ends, so it is one longer
    only_for: Literal["first", "last"] | None = None  # it is large, mostly empty, and sent to just this stage

    def join(self, parts: Sequence[Any]) -> np.ndarray:
        """Lay lists or arrays end to end. Rows that are shorter than the longest end in zeros."""
        if len(self.axes) == 1 and not (parts and isinstance(parts[0], np.ndarray)):  # one call is much quicker
            return np.array([0] * self.bounds + [*chain.from_iterable(parts)], self.dtype)
        width = [max((len(part[0]) for part in parts), default=0)] if len(self.axes) == 2 else []
        joined, start = np.zeros((self.bounds + sum(map(len, parts)), *width), self.dtype), int(self.bounds)
        for part in parts:
            place = joined[start : start + len(part)]
            (place[:, : len(part[0])] if width else place)[...] = part
            start += len(part)
        return joined


def mask_words(vocab_size: int) -> int:
    """The length of a mask. Token t is bit t % 32 of word t // 32."""
    return -(-vocab_size // 32)


def _array(dtype: Any, *axes: str, **options: Any) -> Any:
    return field(metadata={"spec": ArraySpec(np.dtype(dtype), axes, **options)})


def _optional(dtype: Any, *axes: str) -> Any:
    """An array that most models leave empty."""
    empty = partial(np.zeros, (0,) * len(axes), dtype)
    return field(default_factory=empty, metadata={"spec": ArraySpec(np.dtype(dtype), axes)})


@dataclass(frozen=True)
class Step:
    """One micro-batch: pieces of several sequences, laid end to end.

    These fields are the one schema of a step. The engine gathers it, hosts send it, and the runner pads, packs and
    unpacks it, all by what is declared here. A new array needs a line here, a request that fills it, and its use.
    """

    first_layer: int
    stop_layer: int
    output: Output
    tokens: np.ndarray = _array(np.int32, "tokens")  # -1 - r stands for what row r of the lane's previous step samples
    positions: np.ndarray = _array(np.int32, "tokens")
    starts: np.ndarray = _array(np.int32, "sequences", bounds=True)  # of each sequence's tokens
    page_tables: np.ndarray = _array(np.int32, "sequences", "pages")  # block by block, a page of each full table
    rows: np.ndarray = _array(ROW, "rows")
    adjustment_starts: np.ndarray = _array(np.int32, "rows", bounds=True)
    adjustments: np.ndarray = _array(ADJUSTMENT, "adjustments", only_for="last")  # at most one for a row and token
    masks: np.ndarray = _array(np.int32, "masks", "mask_words", only_for="last")  # a bit for each token, set if allowed
    hidden: np.ndarray = _array(np.float32, "tokens", "width", only_for="first")  # in place of `tokens`, unless empty
    lane: int = 0  # a pipeline has one for each stage, and holds one step of each at a time
    # Like `page_tables`, but from the oldest block that the sequence's first token in this step sees.
    sliding_tables: np.ndarray = _optional(np.int32, "sequences", "sliding_pages")
    long: np.ndarray = _optional(np.int32, "sequences")  # 1 for those that take LongRoPE's long factors
    adapters: np.ndarray = _optional(np.int32, "sequences")  # each one's slot, counted from 1; 0 for none


ARRAYS: dict[str, ArraySpec] = {each.name: each.metadata["spec"] for each in fields(Step) if each.metadata}
SCALARS = tuple(each.name for each in fields(Step) if not each.metadata)


@dataclass(frozen=True)
class PageLayout:
    """A page holds PAGE_SIZE tokens of some of each stage's layers. A sequence has a table for each such group."""

    full: int = 1  # tables that keep every token
    sliding: int = 0  # tables whose layers see at most `window` tokens
    window: int = 0
    layers: int = 0  # in a page; 0 stands for all of a stage's

    @property
    def tables(self) -> int:
        return self.full + self.sliding


ONE_TABLE = PageLayout()


@dataclass(frozen=True)
class Limits:
    """What a runner was built to hold."""

    pages: int
    max_context: int
    max_running: int
    max_step_tokens: int
    stages: int = 1
    draft_context: int = 0  # the positions that its draft model takes; 0 without one
    layout: PageLayout = ONE_TABLE
    short_length: int = 0  # the most tokens in a sequence with LongRoPE's short factors; 0 without LongRoPE
    adapters: int = 0  # slots for them
    adapter_rank: int = 0

    def tokens_in(self, pages: int) -> int:
        """So many pages are the memory of this many tokens in every layer."""
        return pages * PAGE_SIZE // self.layout.tables

    @property
    def kv_tokens(self) -> int:
        return self.tokens_in(self.pages)

    @property
    def depth(self) -> int:
        """Steps in flight: one in each stage, and one queued behind them."""
        return self.stages + 1

    @property
    def ahead(self) -> int:
        """The most tokens in flight."""
        return self.depth * self.max_step_tokens

    @property
    def max_rows(self) -> int:
        return min(max(self.max_running, 64), self.max_step_tokens)

    @property
    def max_adjustments(self) -> int:
        return max(self.max_context + MAX_BIASES, 512 * self.max_running)


@dataclass(frozen=True)
class Description:
    """How a runner computes, for logs and status pages."""

    mesh: str
    kernels: str
    platform: str
    quantize: str | None  # the option, or the formats of a model that came quantized
    stage_layers: tuple[int, ...] = ()  # how many each stage has
    device_processes: tuple[int, ...] = ()  # the process of each device, stage by stage
    kv_dtype: str | None = None  # what the cache is held as, whether that was asked for or not
    first_layer: int = 0  # it holds these layers, and the embedding and the head if they reach the model's ends
    stop_layer: int = 0


class Runner(Protocol):
    """Holds weights and KV pages, and nothing that the engine could not rebuild by sending the tokens again."""

    limits: Limits
    description: Description

    def submit(self, step: Step) -> None:
        """Start a step without waiting for it. At most `limits.depth` are uncollected."""

    def collect(self) -> np.ndarray:
        """Wait for the oldest uncollected step, and return what its `output` names."""

    def draft(self, step: Step) -> np.ndarray:
        """Run a step on the draft model at once, and return its samples. Only the mesh's first process takes part."""

    def load_adapter(self, slot: int, factors: Factors) -> None:
        """For the steps that follow. Steps in flight that name this slot may get either adapter."""

    def close(self) -> None: ...
