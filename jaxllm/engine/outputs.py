"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxllm.text.tools import ToolCall, join_calls


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # the part of the prompt that came from the prefix cache
    completion_tokens: int
    # Speculation. Like timing, these differ from run to run.
    draft_tokens: int = field(default=0, compare=False)  # guesses that the model checked
    accepted_tokens: int = field(default=0, compare=False)  # those that were right, and are part of the completion
    reasoning_tokens: int = 0  # the part of the completion that was reasoning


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
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Completion:
    text: str  # without the stop
    token_ids: list[int]  # generated only, with the stop token
    prompt_token_ids: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    logprobs: list[float] | None  # one for each of token_ids, before temperature and penalties
    top_logprobs: list[dict[int, float]] | None  # likeliest first
    prompt_logprobs: list[float] | None  # with echo: one for each prompt token but the first
    prompt_top_logprobs: list[dict[int, float]] | None
    usage: Usage
    timing: Timing = field(compare=False)
    reasoning: str | None = None  # what a chat model thought before `text`
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, for the conversation to go on with."""
        content = self.text or (None if self.tool_calls else "")
        more = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": content} | {key: value for key, value in more.items() if value}


@dataclass(frozen=True)
class Score:
    """How likely a text is. Entry i of the last two fields is about `token_ids[i + 1]`."""

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: list[bool]


def merge_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Consecutive chunks as one."""
    first, last = chunks[0], chunks[-1]
    if len(chunks) == 1:
        return first
    lists = ("token_ids",) if first.logprobs is None else ("token_ids", "logprobs", "top_logprobs")
    joined: dict[str, Any] = {name: [item for chunk in chunks for item in getattr(chunk, name)] for name in lists}
    return replace(
        first,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning or "" for chunk in chunks) or None,
        tool_calls=join_calls(call for chunk in chunks for call in chunk.tool_calls),
        finish_reason=last.finish_reason,
        usage=last.usage,
        timing=last.timing,
        **joined,
    )


def join_chunks(chunks: Sequence[Chunk]) -> Completion:
    """All the chunks of an answer."""
    whole = merge_chunks(chunks)
    assert whole.finish_reason and whole.usage and whole.timing
    return Completion(**vars(whole))


def to_score(completion: Completion) -> Score:
    """Read the result of a request made with `engine.SCORING`."""
    logprobs, tops = completion.prompt_logprobs or [], completion.prompt_top_logprobs or []
    greedy = [value >= max(top.values()) for value, top in zip(logprobs, tops, strict=True)]
    return Score(completion.prompt_token_ids, logprobs, greedy)
