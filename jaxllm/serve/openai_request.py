"""Reads the body of an OpenAI completion or chat request."""

import reprlib
from dataclasses import dataclass
from typing import Any

from jaxllm.api.prompts import samplings, split_prompts
from jaxllm.api.rpc.outcomes import NotFound
from jaxllm.base.declare import boolean, integer, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import parse_object
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake, is_chat
from jaxllm.engine.sampling import MAX_LOGPROBS, SAMPLING_NAMES
from jaxllm.serve.jsonbody import check_supported, set_fields

MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
_COMPLETION_TOKENS = 16  # OpenAI's default

_UNSUPPORTED_IN_CHAT = {"prompt": (), "template_kwargs": ({},), "echo": (False,), "add_special_tokens": (False,)}
_UNSUPPORTED_IN_COMPLETIONS = {"messages": (), "top_logprobs": (0,), "add_special_tokens": (True,)}
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
_KNOWN = ("max_completion_tokens", "top_logprobs", "chat_template_kwargs", "stream")


@dataclass(frozen=True)
class OpenAIRequest:
    chat: bool
    generations: list[Generation]  # n for the first prompt, then n for the second
    n: int
    stream: bool
    include_usage: bool
    return_token_ids: bool


def read_request(data: bytes, chat: bool, model: str, intake: Intake) -> OpenAIRequest:
    """Everything that is cheap to check is checked before any text is tokenized."""
    body = set_fields(parse_object(data, "the body"))
    check_model(body.get("model") or model, model)
    n = integer(1, MAX_N)("n", body.get("n", 1))
    check_supported(
        body, _KNOWN, {"best_of": (1, n), **(_UNSUPPORTED_IN_CHAT if chat else _UNSUPPORTED_IN_COMPLETIONS)}
    )
    stream = boolean("stream", body.get("stream", False))
    usage = boolean("stream_options.include_usage", _section(body, "stream_options").get("include_usage", False))
    with_ids = boolean("return_token_ids", body.get("return_token_ids", intake.tokenizer is None))
    prompts = [_messages(body)] if chat else _prompts(body)
    if len(prompts) * n > MAX_CHOICES:
        raise InvalidArgument(
            f"prompt has {len(prompts)} entries and n is {n}; ask for at most {MAX_CHOICES} choices", param="prompt"
        )
    chosen = samplings(len(prompts) * n, None, _sampling_options(body, chat))
    switches = {name: body[name] for name in _TEMPLATE_SWITCHES if name in body}
    template_kwargs = _section(body, "chat_template_kwargs") | switches
    generations = []
    for index, prompt in enumerate(prompts):
        if not chat and isinstance(prompt, list):
            intake.check_length(len(prompt), "prompt")
        first, *others = chosen[index * n : (index + 1) * n]
        generations.append(generation := intake.generation(prompt, first, template_kwargs))
        generations += [intake.generation(prompt, one, ids=generation.tokens) for one in others]
    return OpenAIRequest(chat, generations, n, stream, usage, with_ids)


def check_model(name: object, served: str) -> None:
    if name != served:
        raise NotFound(f"model {reprlib.repr(name)} is not served here; use {served!r}", param="model")


def _section(body: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := body.get(name, {}), dict):
        raise refuse(name, "an object", section)
    return {key: value for key, value in section.items() if value is not None}


def _messages(body: dict[str, Any]) -> Any:
    if not is_chat(messages := body.get("messages")):
        raise refuse("messages", 'a list such as [{"role": "user", "content": "Hi"}]', messages)
    return messages


def _prompts(body: dict[str, Any]) -> list[Any]:
    prompts, _ = split_prompts(body.get("prompt"))
    if any(not isinstance(prompt, str | list) or is_chat(prompt) for prompt in prompts):
        raise refuse("prompt", "a string, a list of token ids, or a list of either", body.get("prompt"))
    return prompts


def _sampling_options(body: dict[str, Any], chat: bool) -> dict[str, Any]:
    options = {name: body[name] for name in SAMPLING_NAMES if name in body}
    if "max_completion_tokens" in body:
        options["max_tokens"] = integer(0)("max_completion_tokens", body["max_completion_tokens"])
    options.setdefault("max_tokens", None if chat else _COMPLETION_TOKENS)
    for name, off in (("top_k", -1), ("stop", "")):  # as some clients spell "off"
        if options.get(name) == off:
            del options[name]
    if chat:
        count = integer(0, MAX_LOGPROBS)("top_logprobs", body.get("top_logprobs", 0))
        wanted = boolean("logprobs", body.get("logprobs", False))
        if count and not wanted:
            raise InvalidArgument("top_logprobs needs logprobs to be true", param="top_logprobs")
        options["logprobs"] = count if wanted else None
    elif isinstance(wanted := options.get("logprobs"), bool):
        options["logprobs"] = 0 if wanted else None
    return options
