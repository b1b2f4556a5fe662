"""jaxllm's own kind of line: a prompt or messages, beside the options of `Sampling`."""

import logging
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field, InstanceOf, WithJsonSchema

from jaxllm.api.prompts import split_conversations, split_prompts
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.engine.intake import Ask
from jaxllm.engine.outputs import Completion
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.batch.work import Work, answer_tasks, with_defaults
from jaxllm.serve.body import CONVERSATION_SCHEMA, SPELLINGS, UNSUPPORTED, OpenAIOptions
from jaxllm.text.chat import check_kwargs

log = logging.getLogger(__name__)

_HTTP_ONLY: dict[str, tuple[Any, ...]] = {
    **{"n": (1,), "best_of": (1,), "max_completion_tokens": (), "top_logprobs": (0,), "sampling": ()},
    **{"chat_template_kwargs": ({},), "add_generation_prompt": (True,), "continue_final_message": (False,)},
    "add_special_tokens": (),
    "include_reasoning": (True,),
    "return_tokens_as_token_ids": (False,),
}
MAX_PROMPTS = 65_536  # in one job
_IDS_SCHEMA = {"type": "array", "items": {"type": "integer"}}


def _one_or_many(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_PROMPTS}]}


def is_column(choices: Any) -> bool:
    """Of a data set, such as ARC's or one of sums. Only a list of texts is the option of that name."""
    numbers = isinstance(choices, list) and choices != [] and all(type(one) in (int, float) for one in choices)
    return numbers or isinstance(choices, dict)


class JobBody(OpenAIOptions):
    """Prompts are checked one by one as they run, so that an error can say which is at fault."""

    unsupported = UNSUPPORTED | _HTTP_ONLY
    spellings = (*SPELLINGS, "id", "prompt", "messages", "template_kwargs")

    id: Any = None
    prompt: Annotated[Any, WithJsonSchema(_one_or_many({"anyOf": [{"type": "string"}, _IDS_SCHEMA]}))] = None
    messages: Annotated[Any, WithJsonSchema(_one_or_many(CONVERSATION_SCHEMA))] = None
    template_kwargs: InstanceOf[dict] = Field(default_factory=dict, description="an object")

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        if is_column(values.get("choices")):
            del values["choices"]
        return super().respell(values)


def warn_of_columns(requests: Sequence[dict[str, Any]]) -> None:
    choices = [request["choices"] for request in requests if request.get("choices") is not None]
    extras = {key for request in requests for key in request}.difference(JobBody.model_fields, _HTTP_ONLY)
    if extras := extras.union(["choices"] * any(map(is_column, choices))):
        log.warning("these keys are not options, and are only copied to the results: %.300r", sorted(extras)[:100])
    if not all(map(is_column, choices)):
        log.warning("a job with choices is answered with one of them; if that is a data set's column, rename it")


def native_work(model: Any, request: dict[str, Any], defaults: Mapping[str, Any]) -> Work:
    body = JobBody.read(request)
    prompt, messages = body.prompt, body.messages
    if (prompt is None) == (messages is None):
        raise InvalidArgument(f"a job needs either prompt or messages, and this has {reprlib.repr([*request])}")
    prompts, _ = split_prompts(prompt) if messages is None else split_conversations(messages)
    if len(prompts) > MAX_PROMPTS:
        raise InvalidArgument(f"the job has {len(prompts)} prompts; give at most {MAX_PROMPTS} on a line")
    if any(split_prompts(one)[1] for one in prompts):
        raise InvalidArgument("prompt is nested too deeply; give a string, a list of token ids, or a list of either")
    template_kwargs = body.with_thinking(body.template_kwargs)
    if messages is None:
        check_kwargs(template_kwargs)  # no template reads them, but their limits hold
    ask = Ask(prompts, Sampling(**with_defaults(body.sampling_options(), defaults)), template_kwargs, body.offered())
    if ask.tools and messages is None:
        raise InvalidArgument("tools need a conversation; give messages, not a prompt", param="tools")
    return Work(answer_tasks(model, ask), _result)


def _result(answers: list[Completion]) -> dict[str, Any]:
    choices = []
    for index, answer in enumerate(answers):
        values = {name: value for name, value in asdict(answer).items() if value is not None and name != "timing"}
        if answer.prompt_logprobs is None:
            del values["prompt_token_ids"]
        if not answer.tool_calls:
            del values["tool_calls"]
        choices.append({"index": index, **values})
    seconds = max(answer.timing.total - answer.timing.queued for answer in answers)
    return {"error": None, "choices": choices, "compute_seconds": round(seconds, 6)}


def native_failure(error: JaxllmError, place: str) -> dict[str, Any]:
    return {"error": f"{place}: {error}", "choices": [], "compute_seconds": 0.0}
