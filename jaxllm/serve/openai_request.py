"""The bodies of OpenAI's completion and chat requests, and the generations that they ask for."""

import abc
import reprlib
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, StrictBool, WithJsonSchema, model_validator

from jaxllm.api.prompts import CONVERSATION, split_prompts
from jaxllm.api.rpc.outcomes import NotFound
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.request_json import parse_object
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.sampling import MAX_LOGPROBS, SAMPLING_NAMES, Sampling
from jaxllm.serve.body import CONVERSATION_SCHEMA, UNSUPPORTED, Body, not_supported, without_nulls
from jaxllm.serve.resources import weigh

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n

# In a jobs file these are columns of a data set, but other servers take them for options.
_EMPTY: tuple[Any, ...] = {}, ""
_UNSUPPORTED = UNSUPPORTED | dict.fromkeys(("reasoning", "thinking", "think", "system", "options", "format"), _EMPTY)

_Flag = Annotated[StrictBool, Field(description="true or false")]
_Object = BeforeValidator(without_nulls), Field(description="an object")
_Ids = Annotated[list[Annotated[InstanceOf[int], WithJsonSchema({"type": "integer"})]], Field(fail_fast=True)]
_Prompts = Annotated[list[str | _Ids], Field(fail_fast=True, max_length=MAX_CHOICES)]


def _integer(default: int | None, low: int, high: int = 2**31 - 1) -> Any:
    return Field(default, ge=low, le=high, description=f"an integer from {low} to {high}")


class StreamOptions(BaseModel, frozen=True):
    include_usage: _Flag = False
    continuous_usage_stats: _Flag = False


class OpenAIBody(Body):
    spellings = (*SAMPLING_NAMES, "max_completion_tokens", "top_logprobs", "chat_template_kwargs", "stream")

    model: str = Field("", description="a string")
    n: int = _integer(1, 1, MAX_N)
    best_of: int = _integer(1, 1, MAX_N)
    max_completion_tokens: int | None = _integer(None, 0)
    stream: _Flag = False
    stream_options: Annotated[StreamOptions, *_Object] = StreamOptions()
    return_token_ids: _Flag = False
    return_tokens_as_token_ids: _Flag = False
    chat_template_kwargs: Annotated[InstanceOf[dict], *_Object] = Field(default_factory=dict)

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "max_completion_tokens" in values:
            values.pop("max_tokens", None)
        off = ("top_k", -1), ("stop", "")  # as some clients spell it
        return {name: value for name, value in values.items() if (name, value) not in off}

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.best_of not in (1, self.n):
            raise not_supported("best_of", self.best_of)
        if (count := len(self.prompts())) * self.n > MAX_CHOICES:
            problem = f"prompt has {count} entries and n is {self.n}; ask for at most {MAX_CHOICES} choices"
            raise InvalidArgument(problem, param="prompt")
        return self

    @abc.abstractmethod
    def prompts(self) -> list[Any]: ...

    def sampling_options(self) -> dict[str, Any]:
        return super().sampling_options() | without_nulls({"max_tokens": self.max_completion_tokens})

    def generations(self, intake: Intake) -> Iterator[Generation]:
        switches = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_unset=True)
        template_kwargs = self.with_thinking(self.chat_template_kwargs | switches)
        return intake.generations(self.prompts(), Sampling(**self.sampling_options()), template_kwargs, self.n)


class CompletionBody(OpenAIBody):
    unsupported = _UNSUPPORTED | {"messages": (), "top_logprobs": (0,), "add_special_tokens": (True,)}

    prompt: str | _Ids | _Prompts = Field(
        union_mode="left_to_right",
        description=f"a string, a list of token ids, or a list of up to {MAX_CHOICES} of either",
    )

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("logprobs"), bool) and values.pop("logprobs"):
            values["logprobs"] = 0
        return super().respell(values)

    def prompts(self) -> list[Any]:
        return split_prompts(self.prompt)[0]

    def sampling_options(self) -> dict[str, Any]:
        return {"max_tokens": 16} | super().sampling_options()  # OpenAI's default


class ChatBody(OpenAIBody):
    unsupported = _UNSUPPORTED | {
        "prompt": (),
        "template_kwargs": ({},),
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    messages: Annotated[
        list[InstanceOf[dict]],
        Field(min_length=1, fail_fast=True, description=CONVERSATION),
        WithJsonSchema(CONVERSATION_SCHEMA),
    ]
    logprobs: _Flag = False
    top_logprobs: int = _integer(0, 0, MAX_LOGPROBS)
    add_generation_prompt: _Flag = True
    continue_final_message: _Flag = False

    def prompts(self) -> list[Any]:
        return [self.messages]

    def sampling_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidArgument("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return {"max_tokens": None} | super().sampling_options() | {"logprobs": logprobs}


def read_request(
    data: bytes, kind: type[OpenAIBody], model: str, intake: Intake
) -> tuple[OpenAIBody, list[Generation], int]:
    """The last is the bytes that they will take. All that is cheap to check is checked before any text is tokenized."""
    values = parse_object(data, "the body")
    check_model(values.get("model") or model, model)
    body = kind.read(values)
    if intake.tokenizer is None and "return_token_ids" not in body.model_fields_set:
        body.return_token_ids = True  # there is no text to return
    try:
        return body, *weigh(body.generations(intake))
    except InvalidArgument as error:
        if error.param == "template_kwargs":
            error.param = "chat_template_kwargs"
        raise


def check_model(name: object, served: str) -> None:
    if name != served:
        raise NotFound(f"model {reprlib.repr(name)} is not served here; use {served!r}", param="model")
