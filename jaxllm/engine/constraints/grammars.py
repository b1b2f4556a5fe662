"""Writes, in llguidance's terms, the grammars of a request's answer, its tool calls and its reasoning."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from jaxllm.engine.constraints.schemas import made_safe
from jaxllm.engine.sampling import Sampling
from jaxllm.text.call_formats import CallFormat
from jaxllm.text.harmony import ANALYSIS, CHANNEL, CONSTRAIN, FINAL, HARMONY, MESSAGE, NAMESPACE, NEXT, REMARK, TOKENS
from jaxllm.text.thoughts import Thought
from jaxllm.text.tools import Tools

# JSON is written one way, as `json.dumps` does. A model cannot lose itself in whitespace, and more tokens are forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANYTHING = "/(?s:.*)/"
_HARMONY_TOKEN = re.compile(f"({'|'.join(map(re.escape, TOKENS))})")
_LONG_REGEX = 4096  # characters; parsing one takes up to a kilobyte for each


@dataclass(frozen=True)
class Grammar:
    text: str
    param: str  # the field that it comes from, for errors
    needs_trial: bool = False  # compiling it might overflow the stack, or take much time or memory
    gbnf: bool = False  # llama.cpp's notation


def answer_grammar(sampling: Sampling) -> Grammar | None:
    if sampling.json_schema is not None:
        return Grammar(f"start: {_json(sampling.json_schema, 'json_schema')}", "json_schema", needs_trial=True)
    if sampling.regex is not None:
        pattern = regex_to_lark(sampling.regex, use_ascii="d")  # who asks for a digit does not mean any script's
        return Grammar(f"start: /{pattern}/", "regex", len(sampling.regex) > _LONG_REGEX)
    if sampling.choices is not None:
        return Grammar("start: CHOICE\nCHOICE: " + " | ".join(map(_literal, sampling.choices)), "choices")
    if sampling.grammar is not None:
        gbnf = re.search(r"(?m)^[ \t]*root[ \t]*::=", sampling.grammar) is not None
        return Grammar(sampling.grammar, "grammar", needs_trial=True, gbnf=gbnf)
    return None


def calls_grammar(tools: Tools, form: CallFormat, or_text: bool) -> Grammar:
    """One call or more. With `or_text`, any text is allowed too, until it has the opener of a call."""
    if form is HARMONY:
        return _harmony_call_grammar(tools, or_text)
    opener, rules = f"({' | '.join(map(_literal, form.openers))})", []
    if or_text:
        text = r"/[^{\s](?s:.*)/" if form.bare else _ANYTHING
        rules += [f"start: TEXT? | opened calls{' | calls' * form.bare}", f"TEXT: {text}"]
        rules += [f"opened[lazy]: {'TEXT?' if form.bare else 'TEXT'} {opener}"]
    else:
        rules += [f"start: {opener}{'?' * form.bare} calls"]
    more = f"({_literal(form.separator)} call)*" if tools.parallel else ""
    rules += [f"calls: {_literal(form.begin)} call {more} {_literal(form.end)}"]
    rules += ["call: " + " | ".join(f"call_{index}" for index in range(len(tools.functions)))]
    for index, (name, function) in enumerate(tools.functions.items()):
        head = _literal(form.before_name + name + form.after_name)
        rules += [f"call_{index}: {head} {_arguments(tools, function)} {_literal(form.tail)}"]
    return Grammar("\n".join(rules), "tools", needs_trial=True)


def _harmony_call_grammar(tools: Tools, or_text: bool) -> Grammar:
    """One call, since its end token ends the answer. The recipient stands after the channel or before it."""
    text = f"({_spelled(REMARK)} TEXT {_spelled(NEXT)})? (call | {_spelled(FINAL)} TEXT)"
    rules = [f"start: {text}", f"TEXT: {_ANYTHING}"] if or_text else ["start: call"]
    rules += [f'body: (" "? {CONSTRAIN} "json" | " json")? {MESSAGE}']
    after, before = [], []
    for index, (name, function) in enumerate(tools.functions.items()):
        rules += [f"call_{index}: body {_arguments(tools, function)}"]
        after += [f"{_literal(name)} call_{index}"]
        before += [f'{_literal(name)} {CHANNEL} "commentary" call_{index}']
    rules += [f'call: {_spelled(HARMONY.opener)} ({" | ".join(after)}) | " to={NAMESPACE}" ({" | ".join(before)})']
    return Grammar("\n".join(rules), "tools", needs_trial=True)


def final_header_grammar() -> Grammar:
    """What comes before a structure in the harmony format."""
    return Grammar(f"start: {_spelled(FINAL)}", "messages")


def thought_grammar(thought: Thought) -> Grammar:
    if thought is ANALYSIS:
        return Grammar(f"start: {_spelled(thought.opener)} {_ANYTHING} {_spelled(thought.closer)}", "messages")
    opener = "" if thought.begun else _literal(thought.opener)
    rules = rf"start: {opener} thought /\n{{1,2}}/?", f"thought[lazy]: {_ANYTHING} {_literal(thought.closer)}"
    return Grammar("\n".join(rules), "messages")


def _arguments(tools: Tools, function: dict[str, Any]) -> str:
    checked = tools.mode == "required" or function.get("strict")
    schema = function.get("parameters", {"additionalProperties": False}) if checked else {}
    return _json({"type": "object"} | schema, "tools")


def _spelled(text: str) -> str:
    """Harmony's tokens are no text to a grammar, so a model draws them only where one names them, as this does."""
    return " ".join(part if part in TOKENS else _literal(part) for part in _HARMONY_TOKEN.split(text) if part)


def _json(schema: Any, param: str) -> str:
    schema = made_safe(schema, param)
    own = schema.get("x-guidance")
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | (own if isinstance(own, dict) else {})})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
