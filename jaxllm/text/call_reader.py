"""Finds the tool calls in an answer as it is written.

What may be a call is held back until it is whole, since a stream cannot take anything back. If it then is not a call of
one of the tools, it is released as text. Only calls that a grammar shapes are passed on as they grow.

The parser is a generator, which yields whenever it needs more text than it has.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

import msgspec

from jaxllm.text.call_formats import CALL_ID, CallFormat
from jaxllm.text.stream import before_partial
from jaxllm.text.tools import MAX_NAME_CHARS, ToolCall, Tools, is_object
from jaxllm.text.xml_arguments import as_json

T = TypeVar("T")
Parse = Generator[None, None, T]
Call = tuple[str, str]  # a name, and arguments

_SPACE = " \t\r\n"
_KEYS = {"name", "type", "id", "parameters", "arguments"}
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallReader:
    """`shaped` says that a grammar makes valid calls of whatever follows the opener.

    With `only_first`, calls are looked for only at the start, since other text follows a grammar of its own.
    """

    def __init__(
        self, form: CallFormat, tools: Tools, new_id: Callable[[int], str], shaped: bool, only_first: bool
    ) -> None:
        self.count = 0  # of the calls so far
        self.in_arguments = False  # of a shaped call
        self.finished = False  # it has the one call that is allowed
        self._form, self._functions, self._parallel = form, tools.functions, tools.parallel
        self._new_id, self._shaped, self._only_first = new_id, shaped, only_first
        self._held, self._at, self._ended = "", 0, False  # text that is not settled, and the parser's place in it
        self._released = ""
        self._sent = 0  # of that
        self._calls: list[ToolCall] = []
        self._parser = self._answer()

    def push(self, text: str, final: bool) -> tuple[str, list[ToolCall]]:
        """The text and the parts of calls that are settled now."""
        self._held, self._ended = self._held + text, final
        next(self._parser, None)
        text, self._sent = self._released[self._sent :], len(self._released)
        calls, self._calls = self._calls, []
        return text, calls

    def _answer(self) -> Parse[None]:
        form = self._form
        yield from self._skip(_SPACE)
        if form.bare and (yield from self._sees("{")):
            yield from self._calls_or_text(bare=True)
        elif (yield from self._takes(form.opener)) or (form.alias and (yield from self._takes(form.alias))):
            yield from self._calls_or_text()
        while not self.finished and (yield from self._text_up_to_opener()):
            yield from self._calls_or_text()

    def _text_up_to_opener(self) -> Parse[bool]:
        """Whitespace is held too, since that around a call is dropped."""
        openers = self._form.openers
        while True:
            if self._only_first and not self.count:
                self._release(len(self._held))
            elif found := [(start, one) for one in openers if (start := self._held.find(one)) >= 0]:
                start, opener = min(found)
                if not self._shaped and _ends_in_code(self._released + self._held[:start]):
                    self._release(start + len(opener))
                    continue
                self._release(len(self._held[:start].rstrip(_SPACE)))
                self._at = self._held.index(opener) + len(opener)
                return True
            elif self._ended:
                self._release(len(self._held.rstrip(_SPACE) if self.count else self._held))
            else:
                self._release(min(len(before_partial(self._held, one).rstrip(_SPACE)) for one in openers))
            if self._ended:
                return False
            yield

    def _calls_or_text(self, bare: bool = False) -> Parse[None]:
        if self._shaped:
            yield from self._shaped_calls()
            while True:  # the grammar ends with them
                yield
        if not (calls := (yield from self._free_calls(bare))):
            return self._release(self._at)
        for name, arguments in calls if self._parallel else calls[:1]:
            self._begin(name)(arguments)
        self.finished = not self._parallel
        if not self._released:  # text that follows is the answer's first
            yield from self._skip(_SPACE)
        self._held, self._at = self._held[self._at :], 0

    def _shaped_calls(self) -> Parse[None]:
        form, lead = self._form, self._form.begin
        while (yield from self._takes(lead + form.before_name)) and (name := (yield from self._name())):
            if not (yield from self._takes(form.after_name)):
                return
            self.in_arguments = True
            self.in_arguments = not is_object((yield from self._object(self._begin(name))))
            lead = form.tail + form.separator

    def _free_calls(self, bare: bool) -> Parse[list[Call] | None]:
        if not self._form.before_name:
            return (yield from self._named_call())
        yield from self._skip(_SPACE)
        is_xml = self._form.xml and (yield from self._takes("<function="))
        calls = yield from self._xml_call() if is_xml else self._json_calls(bare)
        if calls is not None and (closer := self._form.closer):
            yield from self._skip(_SPACE)
            if not (yield from self._takes(closer)):
                if not closer.startswith(self._held[self._at :]):  # the answer may end without it
                    return None
                self._at = len(self._held)
        return None if bare and self._at < len(self._held) else calls

    def _xml_call(self) -> Parse[list[Call] | None]:
        name, written = (yield from self._name(ends=">")), {}
        if name not in self._functions or not (yield from self._takes(">")):
            return None
        yield from self._skip(_SPACE)
        while (yield from self._takes("<parameter=")):
            key = yield from self._name(ends=">")
            if not (yield from self._takes(">")) or (value := (yield from self._up_to("</parameter>"))) is None:
                return None
            written[key] = value
            yield from self._skip(_SPACE)
        return [(name, as_json(written, self._functions[name]))] if (yield from self._takes("</function>")) else None

    def _json_calls(self, bare: bool) -> Parse[list[Call] | None]:
        """One object with a name and arguments, or several, perhaps in a list."""
        listed, calls = (yield from self._takes("[")), []
        yield from self._skip(_SPACE)
        while (yield from self._sees("{")):
            if bare and not (yield from self._begins_as_a_call()):
                return None
            if not (call := self._as_call((yield from self._object()), bare)):
                return None
            calls.append(call)
            yield from self._skip(_SPACE + ",;")
        return None if listed and not (yield from self._takes("]")) else calls

    def _begins_as_a_call(self) -> Parse[bool]:
        """So that other JSON is not held back."""
        start, self._at, found = self._at, self._at + 1, False
        yield from self._skip(_SPACE)
        for key in _KEYS:
            found = found or (yield from self._sees(f'"{key}"'))
        self._at = start
        return found

    def _as_call(self, text: str, bare: bool) -> Call | None:
        try:
            fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            name = msgspec.json.decode(fields["name"], type=str)
            if "arguments" not in fields and not fields.keys() <= _KEYS:  # a definition, or arguments out of place
                return None
            arguments = bytes(fields.get("arguments") or fields.get("parameters") or b"null").decode()
            if arguments == "null" and not bare:  # without an opener, a name alone is just JSON
                arguments = "{}"
            if arguments.startswith('"'):  # as OpenAI's API has them
                arguments = msgspec.json.decode(arguments)
        except (KeyError, msgspec.DecodeError, RecursionError):
            return None
        return (name, arguments) if name in self._functions and is_object(arguments) else None

    def _named_call(self) -> Parse[list[Call] | None]:
        name = yield from self._name()
        if (yield from self._takes(CALL_ID)):
            yield from self._name()
        if name not in self._functions or not (yield from self._takes(self._form.after_name)):
            return None
        yield from self._skip(_SPACE)
        arguments = (yield from self._object()) if (yield from self._sees("{")) else ""
        call = self._as_call(f'{{"name": "{name}", "arguments": {arguments}}}', bare=False)
        return [call] if call else None

    def _begin(self, name: str) -> Callable[[str], None]:
        """Start a call. Its arguments go to the function that this returns."""
        id, self.count = self._new_id(self.count), self.count + 1
        self._calls.append(ToolCall.of(id, name, ""))
        return lambda arguments: self._calls.append(ToolCall.of(id, name, arguments))

    def _release(self, count: int) -> None:
        self._released, self._held, self._at = self._released + self._held[:count], self._held[count:], 0

    # What the parser is made of. Each waits for as much text as it needs, or for the end.

    def _sees(self, text: str) -> Parse[bool]:
        while not self._ended and len(self._held) - self._at < len(text) and text.startswith(self._held[self._at :]):
            yield
        return self._held.startswith(text, self._at)

    def _takes(self, text: str) -> Parse[bool]:
        if found := (yield from self._sees(text)):
            self._at += len(text)
        return found

    def _skip(self, characters: str) -> Parse[None]:
        while (yield from self._more()) and self._held[self._at] in characters:
            self._at += 1

    def _name(self, ends: str = '"[') -> Parse[str]:
        start = self._at
        while self._at - start < MAX_NAME_CHARS and (yield from self._more()) and self._held[self._at] not in ends:
            self._at += 1
        return self._held[start : self._at].strip()

    def _up_to(self, marker: str) -> Parse[str | None]:
        """The text before a marker, which is taken too."""
        searched = start = self._at
        while (stop := self._held.find(marker, searched)) < 0:
            if self._ended:
                return None
            searched = max(start, len(self._held) - len(marker))
            yield
        self._at = stop + len(marker)
        return self._held[start:stop]

    def _object(self, hear: Callable[[str], None] = lambda piece: None) -> Parse[str]:
        """From a brace to the one that closes it. `hear` gets each piece as it comes."""
        start, depth, in_string, escaped = self._at, 0, False, False
        while (self._at == start or depth) and (yield from self._more()):
            piece, self._at = self._at, len(self._held)
            marks, escaped = _STRUCTURE.finditer(self._held, piece + escaped), False
            for mark in marks:
                escaped, in_string = mark[0] == "\\", in_string != (mark[0] == '"')
                depth += 0 if in_string else (mark[0] == "{") - (mark[0] == "}")
                if not depth:
                    self._at = mark.end()
                    break
            hear(self._held[piece : self._at])
        return self._held[start : self._at]

    def _more(self) -> Parse[bool]:
        while self._at == len(self._held) and not self._ended:
            yield
        return self._at < len(self._held)


def _ends_in_code(text: str) -> bool:
    """In Markdown: in a fenced block, or between backticks on its last line."""
    parts = text.split("```")
    return len(parts) % 2 == 0 or len(re.findall("`+", parts[-1].rpartition("\n")[2])) % 2 == 1
