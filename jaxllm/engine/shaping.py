"""What an answer must look like, and how it is read: the part of a generation that follows from schemas and tools."""

import hashlib
import secrets
from collections.abc import Callable
from functools import partial

from jaxllm.engine.constraints.compiler import Compiler
from jaxllm.engine.constraints.constraint import Constraint, Track
from jaxllm.engine.constraints.grammars import Grammar, calls_grammar, final_header_grammar, thought_grammar
from jaxllm.text.call_reader import CallReader
from jaxllm.text.harmony import Opening
from jaxllm.text.harmony_reader import HarmonyReader
from jaxllm.text.prompting import ChatPrompt
from jaxllm.text.reply import InlineReader, ReplyReader
from jaxllm.text.thoughts import ThoughtReader
from jaxllm.text.tools import Tools


class Shape:
    """Of the answers to one prompt. It compiles their grammars, and makes each choice a constraint and a reader.

    | tool_choice | Without a structure                        | With one        |
    | none        | any text                                   | the structure   |
    | auto        | any text; if a tool is strict, valid calls | either          |
    | required    | valid calls                                | valid calls     |
    """

    def __init__(
        self,
        structure: Grammar | None,
        chat: ChatPrompt | None,
        tools: Tools | None,
        compiler: Callable[[str], Compiler],
        vocab_size: int,
        token_seconds: float,
    ) -> None:
        self._thought, self._form = (chat.thought, chat.call_format) if chat else (None, None)
        self._tools, self._prompt = tools, chat.text if chat and self._form else ""
        self._harmony = chat.harmony if chat else None
        grammars = [structure] if structure else []
        self._shaped = False  # whether whatever begins as a call is sure to be one
        if tools and self._form:
            required, strict = tools.mode == "required", any(one.get("strict") for one in tools.functions.values())
            self._shaped = required or (strict and not structure)
            if self._shaped or structure:
                calls = calls_grammar(tools, self._form, or_text=not required and not structure)
                grammars = [calls] if self._shaped else [*grammars, calls]

        def track(grammar: Grammar) -> Callable[[], Track]:
            compile = compiler(grammar.param).compile
            needs_header = grammar is structure and self._harmony is Opening.IN_HEADER
            lead = compile(final_header_grammar()) if needs_header else None
            return partial(Track, compile(grammar), grammar.param, vocab_size, token_seconds, lead)

        self._answers = list(map(track, grammars))
        self._thinks = track(thought_grammar(self._thought)) if grammars and self._thought else None

    def constraint(self) -> Constraint | None:
        if not self._answers:
            return None
        answers, must_think = [new() for new in self._answers], bool(self._thought and self._thought.begun)
        return Constraint(answers, self._thinks() if self._thinks else None, must_think)

    def reader(self, seed: int | None) -> ReplyReader | None:
        """The ids of calls follow from the seed, so that the processes of a script go on with one conversation."""
        key = ascii((secrets.randbits(64) if seed is None else seed % 2**64, len(self._prompt), self._prompt[-999:]))
        if self._harmony:
            tools = self._tools if self._form else None
            return HarmonyReader(self._harmony, tools, partial(_call_id, key), self._shaped)
        thoughts, calls = ThoughtReader(self._thought) if self._thought else None, None
        if self._tools and self._form:
            only_first = bool(self._answers) and not self._shaped
            calls = CallReader(self._form, self._tools, partial(_call_id, key), self._shaped, only_first)
        return InlineReader(thoughts, calls) if thoughts or calls else None


def _call_id(key: str, index: int) -> str:
    return "call_" + hashlib.sha256(f"{key}{index}".encode()).hexdigest()[:24]
