"""The bodies of OpenAI's completion and chat requests, and what they ask for."""

import abc
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, InstanceOf, WithJsonSchema, model_validator

from jaxllm.api.prompts import CONVERSATION, split_prompts
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.intake import Ask
from jaxllm.engine.sampling import MAX_LOGPROBS, Sampling
from jaxllm.serve.body import CONVERSATION_SCHEMA, SPELLINGS, UNSUPPORTED, OpenAIOptions
from jaxllm.serve.dialects.dialect import Answering, AskingBody, Reply
from jaxllm.serve.dialects.openai_reply import OpenAIReply
from jaxllm.serve.fields import OBJECT, AnyObject, Flag, integer_field, not_supported, without_nulls

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n

# In a jobs file these are columns of a data set, but other servers take them for options.
_EMPTY: tuple[Any, ...] = {}, ""
_UNSUPPORTED = UNSUPPORTED | dict.fromkeys(("reasoning", "thinking", "think", "system", "options", "format"), _EMPTY)
# For the other dialects to refuse.
CHAT_ONLY = _UNSUPPORTED | {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("echo", "continue_final_message", "return_token_ids", "add_special_tokens"), (False,)),
    **dict.fromkeys(("include_reasoning", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("logprobs", "max_completion_tokens"), ()),
    "top_logprobs": (0,),
    "template_kwargs": ({},),
}

Ids = Annotated[list[Annotated[InstanceOf[int], WithJsonSchema({"type": "integer"})]], Field(fail_fast=True)]
Conversation = Annotated[
    list[InstanceOf[dict]],
    Field(min_length=1, fail_fast=True, description=CONVERSATION),
    WithJsonSchema(CONVERSATION_SCHEMA),
]
_Prompts = Annotated[list[str | Ids], Field(fail_fast=True, max_length=MAX_CHOICES)]


class StreamOptions(BaseModel, frozen=True):
    include_usage: Flag = False
    continuous_usage_stats: Flag = False


class OpenAIBody(OpenAIOptions, AskingBody):
    renamed = {"template_kwargs": "chat_template_kwargs"}
    spellings = (*SPELLINGS, "max_completion_tokens", "top_logprobs", "chat_template_kwargs", "stream")

    n: int = integer_field(1, 1, MAX_N)
    best_of: int = integer_field(1, 1, MAX_N)
    max_completion_tokens: int | None = integer_field(None, 0)
    include_reasoning: Flag = True
    stream_options: Annotated[StreamOptions, *OBJECT] = StreamOptions()
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False
    chat_template_kwargs: AnyObject = Field(default_factory=dict)

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "max_completion_tokens" in values:
            values.pop("max_tokens", None)
        off = ("top_k", -1), ("stop", "")  # as some clients spell it
        return super().respell({name: value for name, value in values.items() if (name, value) not in off})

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

    def ask(self) -> Ask:
        switches = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_unset=True)
        template_kwargs = self.with_thinking(self.chat_template_kwargs | switches)
        return Ask(self.prompts(), Sampling(**self.sampling_options()), template_kwargs, self.offered(), self.n)

    def reply(self, answering: Answering) -> Reply:
        return OpenAIReply(self, answering, chat=isinstance(self, ChatBody))


class CompletionBody(OpenAIBody):
    unsupported = _UNSUPPORTED | {"messages": (), "top_logprobs": (0,), "add_special_tokens": (True,)}

    prompt: str | Ids | _Prompts = Field(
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

    messages: Conversation
    logprobs: Flag = False
    top_logprobs: int = integer_field(0, 0, MAX_LOGPROBS)
    add_generation_prompt: Flag = True
    continue_final_message: Flag = False

    def prompts(self) -> list[Any]:
        return [self.messages]

    def sampling_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidArgument("top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return {"max_tokens": None} | super().sampling_options() | {"logprobs": logprobs}
