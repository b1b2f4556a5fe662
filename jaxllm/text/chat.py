"""Chat templates: finds a model's, and renders a conversation with it."""

import os
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.jsonfile import Settings, read_text
from jaxllm.base.request_json import json_copy
from jaxllm.text.messages import CallForm, read_messages
from jaxllm.text.sandbox import CheckLength, compile_template, run_template

MAX_KWARGS_BYTES = 2**21
# To continue the last message, this is appended to it, and the rendered text is cut where it appears, which drops the
# template's end of turn. If its space is gone, the template trims messages, and so the text is trimmed too.
_CUT = "JAXLLM_CONTINUES_HERE "


class Refused(InvalidArgument):
    """The template itself objects to a conversation."""


class ChatTemplate:
    """A model's templates by name. Each compiles on first use, so that a broken one spoils only chat."""

    def __init__(self, sources: Mapping[str, str], origin: str, special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._origin = origin
        self._special_tokens = special_tokens

    def __bool__(self) -> bool:
        return bool(self._sources)

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def source(self, with_tools: bool = False) -> str:
        if source := (with_tools and self._sources.get("tool_use")) or self._sources.get("default"):
            return source
        raise InvalidArgument(
            "the model has no chat template; give one with --chat-template, or send a plain prompt, not messages",
            param="messages",
        )

    def render(
        self, messages: Any, template_kwargs: Mapping[str, Any] | None = None, check_length: CheckLength | None = None
    ) -> str:
        """`check_length` hears how long the text is, as it grows."""
        options = check_kwargs({} if template_kwargs is None else template_kwargs)
        source = self.source(with_tools=options.get("tools") is not None)
        continues = options.pop("continue_final_message", False)
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues, **self._special_tokens}
        variables = defaults | options
        if variables.get("enable_thinking", True) is None:  # to a template, null is false
            del variables["enable_thinking"]
        objections = []
        for form in CallForm:
            variables["messages"] = checked = read_messages(messages, source, form)
            if continues:
                checked[-1]["content"] += _CUT
            try:
                text = run_template(compile_template(source, self._origin), variables, check_length)
                break
            except JaxllmError:
                raise
            except Exception as error:
                objections.append(f"{error!s:.500}")
                if form is CallForm.NO_NULL or not any("tool_calls" in message for message in checked):
                    problem = f"the chat template refused these messages: {'; or: '.join(dict.fromkeys(objections))}"
                    raise Refused(problem, param="messages") from None
        return _cut(text) if continues else text


def _cut(text: str) -> str:
    text, cut, rest = text.rpartition(_CUT.strip())
    if not cut:
        problem = "continue_final_message cannot work: the chat template leaves out the last message"
        raise InvalidArgument(problem, param="continue_final_message")
    return text if rest.startswith(" ") else text.rstrip()


def check_kwargs(options: Any) -> dict[str, Any]:
    """A copy of a template's variables."""
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        problem = f"template_kwargs must map variable names to values, found {reprlib.repr(options)}"
        raise InvalidArgument(problem, param="template_kwargs")
    for key in ("messages", "chat_template"):
        if key in options:
            raise InvalidArgument(
                f"template_kwargs cannot set {key}, which is an argument of its own", param="template_kwargs"
            )
    switches = ("add_generation_prompt", "continue_final_message")
    for key in switches:
        if not isinstance(options.get(key, False), bool):
            raise refuse(key, "true or false", options[key])
    if not isinstance(options.get("enable_thinking"), bool | None):  # to a template, "false" is true
        raise refuse("enable_thinking", "true or false", options["enable_thinking"])
    if all(options.get(key) for key in switches):
        raise InvalidArgument(f"{' and '.join(switches)} exclude each other; set only one", param=switches[1])
    return json_copy(dict(options), "template_kwargs", MAX_KWARGS_BYTES)


def find_templates(
    file: Callable[[str], Path | None], config: Settings, given: str | None
) -> tuple[dict[str, str], str]:
    """The templates by name, and where they come from. `given` is a template's text or path."""
    if given is not None:
        sources, origin = _given_template(given)
        for source in sources.values():
            compile_template(source, origin)
        return sources, origin
    if path := file("chat_template.jinja"):
        paths = {"default": path, "tool_use": file("additional_chat_templates/tool_use.jinja")}
        return {name: read_text(found) for name, found in paths.items() if found}, str(path)
    if not config.has("chat_template"):
        config = Settings.read(file("chat_template.json"))
    return _stored_templates(config), config.origin


def _given_template(given: Any) -> tuple[dict[str, str], str]:
    if not isinstance(given, str | os.PathLike):
        raise refuse("chat_template", "a template's text or path", given)
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return {"default": given}, "chat_template"
    path = Path(os.path.expanduser(given))
    if not os.path.isfile(path):
        raise InvalidArgument(f"chat_template {given!r:.200} is neither a file nor a Jinja template; check the path")
    sources = _stored_templates(Settings.read(path)) if path.suffix == ".json" else {"default": read_text(path)}
    if not sources.get("default"):
        raise InvalidArgument(f"{path} holds no chat template; give a Jinja file, or JSON with a chat_template entry")
    return sources, str(path)


def _stored_templates(config: Settings) -> dict[str, str]:
    expected = "a template, or a list of objects with a name and a template"
    stored = config.get("chat_template", {}, (str, list, dict), expected)
    if isinstance(stored, str):
        return {"default": stored}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(source, str) for source in stored.values()):
        raise config.wrong("chat_template", expected)
    return stored
