"""What the routes that generate have in common."""

import abc
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from jaxllm.api.rpc.outcomes import NotFound
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.request_json import parse_object
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Ask, Intake
from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.serve.body import Body
from jaxllm.serve.fields import Fields, Flag
from jaxllm.serve.resources import weigh
from jaxllm.text.tokenizer import Tokenizer

F = TypeVar("F", bound=Fields)

_LENGTHS = ("max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Answering:
    """What a reply needs beside the chunks. A batch that runs on a server has no generations and no tokenizer."""

    request_id: str
    model: str
    generations: Sequence[Generation] = ()
    tokenizer: Tokenizer | None = None


class Reply(abc.ABC):
    """The answer to one request: `whole`, or an `event` for each chunk and then `end` or `failure`."""

    @abc.abstractmethod
    def whole(self, completions: Sequence[Completion]) -> bytes: ...

    @abc.abstractmethod
    def event(self, index: int, chunk: Chunk) -> bytes: ...

    @abc.abstractmethod
    def end(self) -> bytes: ...

    @abc.abstractmethod
    def failure(self, error: JaxllmError) -> bytes: ...


class AskingBody(Body):
    renamed: ClassVar[dict[str, str]] = {}  # fields that an error may blame, and their names here

    model: str = Field("", description="a string")
    stream: Flag = False

    @abc.abstractmethod
    def ask(self) -> Ask: ...

    @abc.abstractmethod
    def reply(self, answering: Answering) -> Reply: ...

    def given_options(self) -> set[str]:
        """The names of those in `Sampling` that it sets, in whatever words."""
        names = {"max_tokens" if name in _LENGTHS else name for name in self.model_fields_set}
        return names.union(one.option for one in self.structures())

    @contextmanager
    def in_its_own_terms(self) -> Iterator[None]:
        """An error in this block blames the field that the caller wrote."""
        renamed = self.renamed | {one.option: one.field for one in self.structures()}
        try:
            yield
        except InvalidArgument as error:
            if own := renamed.get(ours := error.param or ""):
                error.param, error.args = own, (re.sub(rf"^(cannot use )?{ours}\b", rf"\g<1>{own}", str(error)),)
            raise


def read_body(data: bytes, kind: type[F], model: str, intake: Intake) -> F:
    """Its `model` may name an adapter."""
    values: dict[str, Any] = parse_object(data, "the body")
    check_model(name := values.get("model") or model, model, intake.adapters.named)
    if name != model:
        if values.get("adapter") not in (None, name):
            raise InvalidArgument("model and adapter name different adapters; leave adapter out", param="adapter")
        values["adapter"] = name
    return kind.read(values)


def read_request(
    data: bytes, kind: type[AskingBody], model: str, intake: Intake
) -> tuple[AskingBody, list[Generation], int]:
    """The last is the bytes that they will take. All that is cheap to check is checked before any text is tokenized."""
    body = read_body(data, kind, model, intake)
    with body.in_its_own_terms():
        return body, *weigh(intake.generations(body.ask()))


def check_model(name: object, served: str, adapters: Collection[str]) -> None:
    if name != served and not (isinstance(name, str) and name in adapters):
        others = ", or an adapter that /v1/models lists" if adapters else ""
        raise NotFound(f"model {reprlib.repr(name)} is not served here; use {served!r}{others}", param="model")
