"""Chat templates: finds a model's, checks messages, and renders them in jinja2's sandbox."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings, read_text

ROLES = ("system", "developer", "user", "assistant", "tool")
# To continue the last message, this is appended to it, and the rendered text is cut where it appears, which drops the
# template's end of turn. If its space is gone, the template trims messages, and so the text is trimmed too.
_CUT = "JAXLLM_CONTINUES_HERE "


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Holds no private name, through which a template could pose as another type to Python code."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike jinja2's own filter, this escapes no HTML and keeps the order of keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(source: str, origin: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    # The class dict would lend a template the methods that the sandbox hides on its instances.
    sandbox.globals.update(dict=lambda *args, **kwargs: dict(*args, **kwargs), namespace=_Namespace)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidArgument(
            f"the chat template in {origin} has an error on line {error.lineno} ({error.message}); "
            "give a correct one with --chat-template"
        ) from None


class ChatTemplate:
    """A model's templates by name. Each compiles on first use, so that a broken one spoils only chat."""

    def __init__(self, sources: Mapping[str, str], origin: str, special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._origin = origin
        self._special_tokens = special_tokens

    def __bool__(self) -> bool:
        return bool(self._sources)

    def render(self, messages: Any, template_kwargs: Mapping[str, Any] | None = None) -> str:
        options = _check_kwargs({} if template_kwargs is None else template_kwargs)
        source = self._sources.get("tool_use") if options.get("tools") is not None else None
        source = source or self._sources.get("default")
        if not source:
            raise InvalidArgument(
                "the model has no chat template; give one with --chat-template, or send a plain prompt, not messages",
                param="messages",
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise refuse("messages", "a list of at least one message", messages)
        messages = [_check_message(message, f"messages[{i}]", source) for i, message in enumerate(messages)]
        continues = options.pop("continue_final_message", False)
        if continues:
            messages[-1]["content"] += _CUT
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues, **self._special_tokens}
        variables = {**defaults, **_json_copy(options, "template_kwargs"), "messages": _json_copy(messages, "messages")}
        template = _compile(source, self._origin)
        try:
            text = template.render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidArgument(
                f"the chat template refused these messages: {error!s:.500}", param="messages"
            ) from None
        if not continues:
            return text
        text, cut, rest = text.rpartition(_CUT.strip())
        if not cut:
            problem = "continue_final_message cannot work: the chat template leaves out the last message"
            raise InvalidArgument(problem, param="continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()


def _json_copy(value: Any, name: str) -> Any:
    """A copy in JSON's types. A template comes with the model, and must not reach the methods of a caller's objects."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{name} must hold only strings, numbers, lists and dicts ({error})", param=name
        ) from None


def _check_kwargs(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise InvalidArgument(
            f"template_kwargs must map variable names to values, found {options!r:.60}", param="template_kwargs"
        )
    for key in ("messages", "chat_template"):
        if key in options:
            raise InvalidArgument(
                f"template_kwargs cannot set {key}, which is an argument of its own", param="template_kwargs"
            )
    switches = ("add_generation_prompt", "continue_final_message")
    for key in switches:
        if not isinstance(options.get(key, False), bool):
            raise refuse(key, "true or false", options[key])
    if all(options.get(key) for key in switches):
        raise InvalidArgument(f"{' and '.join(switches)} exclude each other; set only one", param=switches[1])
    return dict(options)


def _check_message(message: Any, name: str, source: str) -> dict[str, Any]:
    """A copy of an OpenAI-style message, in the form that templates expect."""
    if not isinstance(message, Mapping):
        raise refuse(name, "an object with a role and content", message)
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    known_to_template = isinstance(role, str) and role and (f"'{role}'" in source or f'"{role}"' in source)
    if role not in ROLES and not known_to_template:  # many templates would drop the message without a word
        raise refuse(f"{name}.role", f"one of {', '.join(ROLES)}", role)
    if role == "developer" and not known_to_template:
        role = "system"
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, f"{name}.content[{i}]") for i, part in enumerate(content))
    elif content is None and calls:
        content = ""
    elif not isinstance(content, str):
        raise refuse(f"{name}.content", "a string or a list of text parts", content)
    # Templates test `'tool_calls' in message`, and clients send nulls for the fields that they do not use.
    checked = {key: value for key, value in message.items() if value is not None}
    if isinstance(calls, list):
        checked["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return {**checked, "role": role, "content": content}


def _part_text(part: Any, name: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise refuse(name, 'only text, as {"type": "text", "text": "..."}', part)
    return part["text"]


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text, and templates expect an object."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def find_templates(
    file: Callable[[str], Path | None], config: Settings, given: str | None
) -> tuple[dict[str, str], str]:
    """The templates by name, and where they come from. `given` is a template's text or path."""
    if given is not None:
        sources, origin = _given_template(given)
        for source in sources.values():
            _compile(source, origin)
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
