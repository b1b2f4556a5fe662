"""Turns what a user asks for into a checked request."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxllm.base.abandon import check_abandoned
from jaxllm.base.declare import boolean, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.lists import as_ids
from jaxllm.engine.adapters import Adapter, Adapters
from jaxllm.engine.adjustments import bias_table
from jaxllm.engine.batch import Kind
from jaxllm.engine.constraints.compiler import Compiler
from jaxllm.engine.constraints.grammars import answer_grammar
from jaxllm.engine.constraints.masks import Masks
from jaxllm.engine.generation import Generation
from jaxllm.engine.sampling import Sampling
from jaxllm.engine.shaping import Shape
from jaxllm.models.config import ModelConfig
from jaxllm.text.chat import check_kwargs
from jaxllm.text.harmony_reader import marks_by_id
from jaxllm.text.prompting import ChatPrompt, chat_prompt
from jaxllm.text.reply import marker_ids
from jaxllm.text.stream import TextStream, echo_of
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import Tools
from jaxllm.text.turn_ends import turn_ends

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | np.ndarray
TemplateKwargs = Mapping[str, Any] | None

# Prose and code have 3 to 5 characters for a token. The limit is far above that, and bounds the work of tokenizing.
MAX_CHARS_PER_TOKEN, MAX_CHARS_AT_LEAST = 16, 2**19
MAX_GRAMMAR_SECONDS = 0.5  # for one token

OTHER_PROMPT, NOT_HELD = "other_prompt", "layers_not_held"  # codes of errors
SCORING = Sampling(max_tokens=0, echo=True, logprobs=1)


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _tools_need_messages() -> InvalidArgument:
    return InvalidArgument("tools need a conversation; send messages, not a plain prompt", param="tools")


def _banning(sampling: Sampling, token: int) -> np.ndarray:
    return bias_table(replace(sampling, logit_bias={**(sampling.logit_bias or {}), token: -math.inf}))


@dataclass(frozen=True)
class Ask:
    """What a front end asks for, whatever its protocol: `n` answers to each prompt."""

    prompts: Sequence[Any]  # all are conversations, or none is
    sampling: Sampling
    template_kwargs: TemplateKwargs = None
    tools: Tools | None = None
    n: int = 1

    def choices(self) -> list["Ask"]:
        """The same, as one for each answer."""
        prompts = [prompt for prompt in self.prompts for _ in range(self.n)]
        return [replace(self, prompts=[p], sampling=self.sampling.for_choice(i), n=1) for i, p in enumerate(prompts)]


@dataclass(frozen=True)
class Intake:
    """Safe to use from any thread. Prompts are tokenized and grammars compiled here, so neither holds up the engine."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    max_context: int
    seeds: random.Random | None = None  # for requests without one, where several processes must draw alike
    default_pooling: Callable[[], str] = lambda: "mean"  # asked only for embeddings, as it may read a file
    adapters: Adapters = field(default_factory=Adapters)
    layers: range | None = None  # that the engine holds; None is all
    identity: Callable[[], dict[str, str]] = dict  # what tells the model from others. It reads files

    @property
    def held(self) -> range:
        return self.layers or range(self.config.num_hidden_layers)

    def check_whole(self, what: str) -> None:
        if self.layers and len(self.layers) < self.config.num_hidden_layers:
            raise self.not_held(f"{what} needs every layer")

    def not_held(self, need: str, param: str | None = None) -> InvalidArgument:
        return InvalidArgument(
            f"{need}, but only layers {self.held.start}:{self.held.stop} of {self.config.num_hidden_layers} are loaded "
            "here; use jaxllm.Chain with servers that hold the others",
            param=param,
            code=NOT_HELD,
        )

    def for_chain(self, max_context: int) -> "Intake":
        """For requests whose earlier layers run on other servers. Unlike `replace`, it keeps the compiler."""
        twin = copy.copy(self)
        vars(twin).update(layers=None, max_context=max_context, compiler=self.compiler)
        return twin

    @cached_property
    def compiler(self) -> Compiler | None:
        ends = self._end_tokens(chat=True)
        return Compiler(self.tokenizer, self.config.vocab_size, ends) if self.tokenizer else None

    def generation(
        self,
        prompt: Prompt | Messages,
        sampling: Sampling,
        template_kwargs: TemplateKwargs = None,
        tools: Tools | None = None,
    ) -> Generation:
        return next(self.generations(Ask([prompt], sampling, template_kwargs, tools)))

    def generations(self, ask: Ask) -> Iterator[Generation]:
        """n for the first prompt, then n for the second. The options are checked once, and so is each prompt."""
        adapter = self.adapters.find(ask.sampling.adapter)
        for generation in self.with_adapter(adapter)._generations(ask):
            generation.adapter = adapter
            yield generation

    def with_adapter(self, adapter: Adapter | None) -> "Intake":
        """With its tokenizer and chat template, if it has its own."""
        if not (adapter and adapter.tokenizer):
            return self
        twin = replace(self, tokenizer=adapter.tokenizer)
        adapter.compiler = vars(twin)["compiler"] = adapter.compiler or twin.compiler
        return twin

    def _generations(self, ask: Ask) -> Iterator[Generation]:
        self.check_whole("generating or scoring")
        prompts, sampling, vocab_size = ask.prompts, ask.sampling, self.config.vocab_size
        self.token_ids(sampling.stop_token_ids, "stop_token_ids")
        self.token_ids(list(sampling.logit_bias or ()), "logit_bias")
        if sampling.stop:
            self._tokenizer("stop", "stop strings need")
        chat, kind, shared = is_chat(prompts[0]), Kind(0, self.config.num_hidden_layers), bias_table(sampling)
        if ask.template_kwargs and not chat:
            check_kwargs(ask.template_kwargs)  # no template reads them, but their limits hold
        if ask.tools and not chat:
            raise _tools_need_messages()
        if chat and sampling.default_length:
            sampling = replace(sampling, max_tokens=None)
        structure = answer_grammar(sampling)
        seconds = math.inf if self.seeds else MAX_GRAMMAR_SECONDS  # no clock may part the processes of a script
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens(chat))}
        for number, prompt in enumerate(prompts):
            check_abandoned()
            rendered = self._render(prompt, ask.template_kwargs, ask.tools) if chat else None
            ids, echo = self.prompt_ids(rendered.text, "messages") if rendered else self.prompt_ids(prompt), ""
            wanted = self.max_context if sampling.max_tokens is None else len(ids) + sampling.max_tokens
            if self.tokenizer and sampling.echo:
                echo = prompt if isinstance(prompt, str) else echo_of(self.tokenizer, ids)
            shape = Shape(structure, rendered, ask.tools, self._compiler, vocab_size, seconds)
            biases = shared if not rendered or rendered.banned is None else _banning(sampling, rendered.banned)
            for index in range(number * ask.n, (number + 1) * ask.n):
                own = sampling.for_choice(index)
                if self.seeds and own.seed is None:
                    own = own.with_seed(self.seeds.getrandbits(63))
                constraint, reader, text = shape.constraint(), shape.reader(own.seed), None
                masks = Masks(constraint, own.min_tokens, ends, vocab_size) if constraint or own.min_tokens else None
                if self.tokenizer:  # a constrained text is exactly the bytes that its grammar saw
                    shown = marker_ids(self.tokenizer) if constraint or reader else frozenset()
                    marks = marks_by_id(self.tokenizer) if rendered and rendered.harmony else None
                    before, is_header = None if constraint else ids, reader.is_header if reader else None
                    text = TextStream(self.tokenizer, before, sampling.stop, shown, marks, is_header)
                length = min(wanted, self.max_context)
                yield Generation(kind, ids, own, length, ends, text, echo, biases=biases, masks=masks, reader=reader)

    def resume(self, generation: Generation, token_ids: Sequence[int], prompt_ids: Sequence[int] = ()) -> None:
        """Have a new generation go on after these tokens. `prompt_ids`, if given, are those that they followed."""
        if prompt_ids and list(prompt_ids) != generation.tokens:
            raise InvalidArgument(
                "the prompt has other tokens here than resume.prompt_token_ids; "
                "go on at a server with the same tokenizer and chat template",
                param="resume.prompt_token_ids",
                code=OTHER_PROMPT,
            )
        name, most = "resume.token_ids", generation.max_length - generation.prompt_length
        if token_ids and len(token_ids) >= most:
            raise InvalidArgument(
                f"{name} has {len(token_ids)} tokens, but max_tokens or max_context ends the answer at {most}; "
                "send the tokens of an unfinished answer",
                param=name,
            )
        generation.resume(self.token_ids(list(token_ids), name))

    def prompt_ids(self, prompt: Prompt | Messages, name: str = "prompt") -> list[int]:
        """The prompt's ids, which are not empty and fit the context. Each check comes before the work it saves.

        `name` is the field that it came from.
        """
        if isinstance(prompt, str):
            self._check_characters(name, len(prompt))
            if (tokenizer := self._tokenizer(name)).exceeds(prompt, self.max_context):
                raise self._too_long(name, f"{len(prompt)} characters, which make more tokens")
            prompt = tokenizer.encode(prompt, name != "messages", name) if prompt else []  # a template writes its BOS
        elif isinstance(prompt, list):
            self.check_length(len(prompt), name)
        ids = self.token_ids(prompt, name)
        self.check_length(len(ids), name)
        return ids

    def chat_ids(self, messages: Messages) -> list[int]:
        """With the same checks."""
        return self.prompt_ids(self._render(messages, None, None).text, "messages")

    def check_length(self, length: int, name: str) -> None:
        if not length:
            raise InvalidArgument(f"{name} is empty; give at least one token", param=name)
        if length > self.max_context:
            raise self._too_long(name, f"{length} tokens")

    def token_ids(self, ids: Any, name: str) -> list[int]:
        array = as_ids(ids, name, "a list of integer token ids" + (" or a string" if name == "prompt" else ""))
        if array.size and len(wrong := array[(array < 0) | (array >= self.config.vocab_size)]):
            last = self.config.vocab_size - 1
            raise InvalidArgument(f"{name} has the id {wrong[0]}; token ids run from 0 to {last}", param=name)
        return array.tolist()

    def tokenize(
        self,
        text: str | Messages,
        add_special_tokens: bool = True,
        template_kwargs: TemplateKwargs = None,
        tools: Tools | None = None,
    ) -> list[int]:
        tokenizer = self._tokenizer("text")
        if isinstance(text, str):
            if tools:
                raise _tools_need_messages()
            return tokenizer.encode(text, boolean("add_special_tokens", add_special_tokens))
        if not is_chat(text):
            raise refuse("text", "a string or a list of messages", text)
        return tokenizer.encode(chat_prompt(tokenizer, text, template_kwargs, tools).text, False, "messages")

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer("token_ids").decode(self.token_ids(token_ids, "token_ids"))

    def _render(self, messages: Any, template_kwargs: TemplateKwargs, tools: Tools | None) -> ChatPrompt:
        if len(messages) > self.max_context:
            raise self._too_long("messages", f"{len(messages)} entries")
        check = partial(self._check_characters, "messages")
        return chat_prompt(self._tokenizer("messages"), messages, template_kwargs, tools, check)

    def _compiler(self, param: str) -> Compiler:
        self._tokenizer(param, f"{param} needs")
        assert self.compiler
        return self.compiler

    def _tokenizer(self, param: str, who: str = "text needs") -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgument(
                f"{who} a tokenizer, and this model has none; use token ids, or pass tokenizer=", param=param
            )
        return self.tokenizer

    def _end_tokens(self, chat: bool) -> Sequence[int]:
        """The config's, and in a chat those that end a turn, which some configs leave out."""
        ends = self.config.eos_token_ids
        if chat and self.tokenizer:
            return (*ends, *turn_ends(self.tokenizer))
        if not ends and self.tokenizer and self.tokenizer.eos_token_id is not None:
            return (self.tokenizer.eos_token_id,)
        return ends

    def _check_characters(self, name: str, chars: int) -> None:
        """Refuse, without tokenizing it, a text that could not fit even as the longest tokens, or is past the limit."""
        longest = self._tokenizer(name).max_token_chars
        if chars > longest * self.max_context:
            raise self._too_long(name, f"{chars} characters, at least {chars // longest} tokens")
        if chars > (limit := max(MAX_CHARS_PER_TOKEN * self.max_context, MAX_CHARS_AT_LEAST)):
            raise self._too_long(name, f"{chars} characters where the limit is {limit}")

    def _too_long(self, name: str, size: str) -> InvalidArgument:
        """Agents shorten their history on this error. LangChain and litellm know it by its words."""
        return InvalidArgument(
            f"{name} is longer than the model's context length: it has {size}, but max_context is {self.max_context}; "
            "shorten it or raise max_context (context_length_exceeded)",
            param=name if name.isidentifier() else None,
            code="context_length_exceeded",
        )
