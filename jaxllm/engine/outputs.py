"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # the part of the prompt that came from the prefix cache
    completion_tokens: int
    # Speculation. Like timing, these differ from run to run.
    draft_tokens: int = field(default=0, compare=False)  # guesses that the model checked
    accepted_tokens: int = field(default=0, compare=False)  # those that were right, and are part of the completion


@dataclass(frozen=True)
class Timing:
    """Seconds from the request's arrival until it left the queue, had its first token, and ended."""

    queued: float
    first_token: float
    total: float


@dataclass(frozen=True)
class Chunk:
    """The new part of a completion. The first has the prompt's fields; the last, the reason, usage and timing."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    usage: Usage | None = None
    timing: Timing | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop
    token_ids: list[int]  # generated only, with the stop token
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[float] | None  # one for each of token_ids, before temperature and penalties
    top_logprobs: list[dict[int, float]] | None  # likeliest first
    prompt_logprobs: list[float] | None  # with echo: one for each prompt token but the first
    prompt_top_logprobs: list[dict[int, float]] | None
    usage: Usage
    timing: Timing = field(compare=False)


@dataclass(frozen=True)
class Score:
    """How likely a text is. Entry i of the last two fields is about `token_ids[i + 1]`."""

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: list[bool]


def join_chunks(chunks: Sequence[Chunk]) -> Completion:
    first, last = chunks[0], chunks[-1]
    assert last.finish_reason and last.usage and last.timing
    scored = first.logprobs is not None
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        prompt_token_ids=first.prompt_token_ids,
        finish_reason=last.finish_reason,
        logprobs=[value for chunk in chunks for value in chunk.logprobs or ()] if scored else None,
        top_logprobs=[top for chunk in chunks for top in chunk.top_logprobs or ()] if scored else None,
        prompt_logprobs=first.prompt_logprobs,
        prompt_top_logprobs=first.prompt_top_logprobs,
        usage=last.usage,
        timing=last.timing,
    )


def to_score(completion: Completion) -> Score:
    """Read the result of a request made with `engine.SCORING`."""
    logprobs, tops = completion.prompt_logprobs or [], completion.prompt_top_logprobs or []
    greedy = [value >= max(top.values()) for value, top in zip(logprobs, tops, strict=True)]
    return Score(completion.prompt_token_ids, logprobs, greedy)
