"""Turns what a user asks for into a checked request."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxllm.base.declare import boolean, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.batch import Kind
from jaxllm.engine.generation import Generation
from jaxllm.engine.sampling import Sampling
from jaxllm.models.config import ModelConfig
from jaxllm.text.stream import TextStream
from jaxllm.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | np.ndarray

SCORING = Sampling(max_tokens=0, echo=True, logprobs=1)


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


@dataclass(frozen=True)
class Intake:
    """Safe to use from any thread. Tokenizing happens here, so that it never holds up the engine."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    max_context: int
    seeds: random.Random | None = None  # for requests without one, where several processes must draw alike

    def generation(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling,
        template_kwargs: Mapping[str, Any] | None = None,
        ids: list[int] | None = None,  # of the prompt, if an earlier call has made them
    ) -> Generation:
        self.token_ids(sampling.stop_token_ids, "stop_token_ids")
        self.token_ids(list(sampling.logit_bias or ()), "logit_bias")
        if sampling.stop:
            self._tokenizer("stop", "stop strings need")
        ids = ids or self.prompt_ids(prompt, template_kwargs)
        if is_chat(prompt) and sampling.default_length:
            sampling = replace(sampling, max_tokens=None)
        if self.seeds and sampling.seed is None:
            sampling = replace(sampling, seed=self.seeds.getrandbits(63))
        wanted = self.max_context if sampling.max_tokens is None else len(ids) + sampling.max_tokens
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens(is_chat(prompt)))}
        text, echo = None, ""
        if self.tokenizer:
            text = TextStream(self.tokenizer, ids, sampling.stop)
            if sampling.echo:
                echo = prompt if isinstance(prompt, str) else self.tokenizer.decode(ids)
        kind = Kind(0, self.config.num_hidden_layers)
        return Generation(kind, ids, sampling, min(wanted, self.max_context), ends, text, echo)

    def prompt_ids(self, prompt: Prompt | Messages, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The ids of a prompt that is not empty and fits the context."""
        name = "messages" if is_chat(prompt) else "prompt"
        if isinstance(prompt, str) or is_chat(prompt):
            self._check_characters(prompt, name)
            prompt = self.tokenize(prompt, True, template_kwargs, name) if len(prompt) else []  # type: ignore[arg-type]
        elif isinstance(prompt, list):
            self.check_length(len(prompt), name)  # before the work of checking each id
        ids = self.token_ids(prompt, name)
        self.check_length(len(ids), name)
        return ids

    def check_length(self, length: int, name: str) -> None:
        if not length:
            raise InvalidArgument(f"{name} is empty; give at least one token", param=name)
        if length > self.max_context:
            raise self._too_long(name, f"{length} tokens")

    def token_ids(self, ids: Any, name: str) -> list[int]:
        expected = "a list of integer token ids" + (" or a string" if name == "prompt" else "")
        try:
            array = np.asarray(ids)
        except (TypeError, ValueError):
            raise refuse(name, expected, ids) from None
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise refuse(name, expected, ids)
        if array.size and len(wrong := array[(array < 0) | (array >= self.config.vocab_size)]):
            last = self.config.vocab_size - 1
            raise InvalidArgument(f"{name} has the id {wrong[0]}; token ids run from 0 to {last}", param=name)
        return array.tolist()

    def tokenize(
        self,
        text: str | Messages,
        add_special_tokens: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
        name: str = "text",
    ) -> list[int]:
        tokenizer = self._tokenizer(name)
        if isinstance(text, str):
            return tokenizer.encode(text, boolean("add_special_tokens", add_special_tokens), name)
        if not is_chat(text):
            raise refuse(name, "a string or a list of messages", text)
        return tokenizer.encode_chat(text, template_kwargs)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer("token_ids").decode(self.token_ids(token_ids, "token_ids"))

    def _tokenizer(self, param: str, who: str = "text needs") -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgument(
                f"{who} a tokenizer, and this model has none; use token ids, or pass tokenizer=", param=param
            )
        return self.tokenizer

    def _end_tokens(self, chat: bool) -> Sequence[int]:
        """The config's. A template ends a turn with the tokenizer's end token, which some configs leave out."""
        ends = self.config.eos_token_ids
        if (chat or not ends) and self.tokenizer and self.tokenizer.eos_token_id is not None:
            return (*ends, self.tokenizer.eos_token_id)
        return ends

    def _check_characters(self, prompt: Any, name: str) -> None:
        """Refuse, without tokenizing it, a text that could not fit even as the longest tokens."""
        longest = self._tokenizer(name).max_token_chars
        if is_chat(prompt) and len(prompt) > self.max_context:
            raise self._too_long(name, f"{len(prompt)} entries")
        if (chars := _characters(prompt)) > longest * self.max_context:
            raise self._too_long(name, f"{chars} characters, at least {chars // longest} tokens")

    def _too_long(self, name: str, size: str) -> InvalidArgument:
        """Agents shorten their history on this error. LangChain knows it by its code, and litellm by its words."""
        return InvalidArgument(
            f"{name} is longer than the model's context length: it has {size}, but max_context is {self.max_context}; "
            "shorten it or raise max_context",
            param=name if name.isidentifier() else None,
            code="context_length_exceeded",
        )


def _characters(value: Any, depth: int = 4) -> int:
    """The length of a prompt's text, or of the content of its messages."""
    if isinstance(value, str):
        return len(value)
    if depth and isinstance(value, Mapping):
        return _characters(value.get("content") or value.get("text"), depth - 1)
    if depth and isinstance(value, list | tuple):
        return sum(_characters(item, depth - 1) for item in value)
    return 0
