"""An answer as a list of blocks, which is how OpenAI's responses and Anthropic's messages have it."""

import abc
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.serve.dialects.dialect import Reply
from jaxllm.serve.dialects.writing import encode


class Holds(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Block:
    holds: Holds
    call_id: str = ""
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list, compare=False)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """In a stream one block is open at a time, and it is the last of `blocks`. A subclass writes the events."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last: Chunk | Completion | None = None

    def whole(self, completions: Sequence[Completion]) -> bytes:
        (completion,) = completions
        self.event(0, completion)
        return encode(self.result()).encode()

    def event(self, index: int, chunk: Chunk | Completion) -> bytes:
        events, self.last = [] if self.last else [self.begin()], chunk
        for block, piece in _parts(chunk):
            if block not in self.blocks[-1:]:
                events += [self.close(last=False)] if self.blocks else []
                self.blocks.append(block)
                events.append(self.open())
            if piece:
                self.blocks[-1].pieces.append(piece)
                events.append(self.add(piece))
        if chunk.finish_reason and self.blocks:
            events.append(self.close(last=True))
        return b"".join(events) or b": writing\n\n"  # a call that is held back must not look like a dead connection

    @abc.abstractmethod
    def result(self) -> dict[str, Any]:
        """The whole reply, as far as it has come."""

    @abc.abstractmethod
    def begin(self) -> bytes: ...

    @abc.abstractmethod
    def open(self) -> bytes: ...

    @abc.abstractmethod
    def add(self, piece: str) -> bytes: ...

    @abc.abstractmethod
    def close(self, last: bool) -> bytes: ...


def _parts(chunk: Chunk | Completion) -> Iterator[tuple[Block, str]]:
    if chunk.reasoning:
        yield Block(Holds.REASONING), chunk.reasoning
    if chunk.text:
        yield Block(Holds.TEXT), chunk.text
    for call in chunk.tool_calls:
        yield Block(Holds.CALL, call.id, call.name), call.arguments
