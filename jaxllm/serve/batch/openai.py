"""The lines of OpenAI's Batch API: a request for one of the HTTP routes, and its response."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxllm.api.llm import LLM
from jaxllm.api.rpc.outcomes import statuses_of
from jaxllm.base.declare import one_of, refuse
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.engine.intake import Ask
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.batch.work import Work, answer_tasks, with_defaults
from jaxllm.serve.dialects.dialect import Answering, AskingBody
from jaxllm.serve.dialects.embeddings import EmbeddingsBody
from jaxllm.serve.dialects.errors import openai_error
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody
from jaxllm.serve.dialects.responses_request import ResponsesBody

_ASKING: dict[str, type[AskingBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}
_url = one_of(*_ASKING, "/v1/embeddings")


def is_openai(request: Any) -> bool:
    """`url` and `body` may also be columns of a data set, beside a prompt."""
    if not isinstance(request, dict) or request.get("prompt") is not None or request.get("messages") is not None:
        return False
    return "custom_id" in request or {"url", "body"} <= request.keys()


def model_named(request: Any) -> str | None:
    body = request.get("body") if is_openai(request) else None
    return name if isinstance(body, dict) and isinstance(name := body.get("model"), str) else None


def openai_work(
    model: Any, name: str, adapters: Sequence[str], request: dict[str, Any], defaults: Mapping[str, Any]
) -> Work:
    """Any `model` but an adapter is ignored, so that a file which was written for another service runs as it is."""
    one_of("POST")("method", request.get("method") or "POST")
    url, values = _url("url", request.get("url")), request.get("body")
    if not isinstance(values, dict):
        raise refuse("body", "an object", values)
    if values.get("adapter") is None:
        values = values | {"adapter": own if (own := model_named(request)) in adapters else defaults.get("adapter")}
    name = values["adapter"] or name
    if url not in _ASKING:
        return _embeddings(model, name, EmbeddingsBody.read(values))
    if (body := _ASKING[url].read(values)).stream:
        raise InvalidArgument("a batch cannot stream; leave stream out", param="stream")
    with body.in_its_own_terms():
        ask, answering = body.ask(), Answering(secrets.token_hex(12), name)
        ask = replace(ask, sampling=_sampling(body, ask, defaults))
    if ask.sampling.logprobs is not None:  # their spellings and offsets need the tokenizer
        if not isinstance(model, LLM):
            raise InvalidArgument(
                "logprobs in OpenAI's lines need the model here; leave out --server", param="logprobs"
            )
        generations = [*(intake := model._engine.intake).generations(ask)]
        tokenizer = intake.with_adapter(generations[0].adapter).tokenizer
        answering = replace(answering, generations=generations, tokenizer=tokenizer)
    reply, tasks = body.reply(answering), [partial(_in_terms_of, body, task) for task in answer_tasks(model, ask)]
    return Work(tasks, lambda answers: _fields(200, reply.whole(answers), answering.request_id))


def openai_failure(error: JaxllmError, place: str) -> dict[str, Any]:
    fields = _fields(statuses_of(error).http, json.dumps(openai_error(error)))
    return fields | {"error": {"code": error.code, "message": f"{place}: {error}"}}


def _in_terms_of(body: AskingBody, task: Callable[[], Any]) -> Any:
    with body.in_its_own_terms():
        return task()


def _sampling(body: AskingBody, ask: Ask, defaults: Mapping[str, Any]) -> Sampling:
    """The flags go between what the body sets and the route's defaults."""
    own = {name: value for name, value in vars(ask.sampling).items() if name in body.given_options()}
    return replace(ask.sampling, **with_defaults(own, defaults))


def _embeddings(model: Any, name: str, body: EmbeddingsBody) -> Work:
    def embed(prompt: Any) -> tuple[Any, int]:
        vector = model.embeddings(
            prompt, pooling=body.pooling, normalize=body.normalize, adapter=body.adapter, progress=False
        )
        return vector, len(model.tokenize(prompt, adapter=body.adapter) if isinstance(prompt, str) else prompt)

    def result(answers: list[tuple[Any, int]]) -> dict[str, Any]:
        vectors, counts = zip(*answers, strict=True)
        return _fields(200, body.reply(vectors, sum(counts), name))

    return Work([partial(embed, prompt) for prompt in body.prompts()], result)


def _fields(status: int, body: str | bytes, request_id: str | None = None) -> dict[str, Any]:
    request_id = request_id or secrets.token_hex(12)
    response = {"status_code": status, "request_id": request_id, "body": json.loads(body)}
    return {"id": f"batch_req_{request_id}", "response": response, "error": None}
