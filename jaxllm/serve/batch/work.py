"""What a line of a jobs file comes to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxllm.engine.intake import Ask, is_chat
from jaxllm.engine.outputs import Completion
from jaxllm.engine.sampling import STRUCTURES


@dataclass(frozen=True)
class Work:
    tasks: Sequence[Callable[[], Any]]  # one for each answer, so that many neither hold up others nor overflow a queue
    result: Callable[[list[Any]], dict[str, Any]]  # the fields of the result, from what the tasks returned


def with_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A job's own structure takes the place of the flags', whichever kinds the two are."""
    replaced = STRUCTURES if any(name in options for name in STRUCTURES) else ()
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(options)


def answer_tasks(model: Any, ask: Ask) -> list[Callable[[], Completion]]:
    """`model` is an LLM or a Client."""
    options: dict[str, Any] = {"template_kwargs": ask.template_kwargs}
    if tools := ask.tools:
        choice = {"function": {"name": tools.named}} if tools.named else tools.mode
        options |= {"tools": tools.definitions, "tool_choice": choice, "parallel_tool_calls": tools.parallel}
    chat = partial(model.chat, **options)  # also for a conversation that is given as a prompt
    return [
        partial(chat if tools or is_chat(prompt) else model.generate, prompt, sampling=one.sampling, progress=False)
        for one in ask.choices()
        for prompt in one.prompts
    ]
