"""The calling conventions that LLM and Client share: one prompt or many, and their sampling options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxllm.base.declare import check_names, integer, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.sampling import Sampling

CONVERSATION = 'a list such as [{"role": "user", "content": "Hi"}]'
MAX_N = 65_536


def split_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """Return the prompts, and whether a list of them was given. Text, ids and messages each count as one."""
    if not isinstance(prompt, str | list | tuple) and hasattr(prompt, "__array__"):
        prompt = np.asarray(prompt).tolist()
    if isinstance(prompt, list | tuple) and prompt:
        first = prompt[0]
        if isinstance(first, str | list | tuple) or getattr(first, "ndim", 0) > 0:
            return list(prompt), True
    return [prompt], False


def split_conversations(messages: Any) -> tuple[list[Any], bool]:
    conversations, many = split_prompts(messages)
    for conversation in conversations:
        if not isinstance(conversation, list | tuple) or not conversation or not isinstance(conversation[0], Mapping):
            raise refuse("messages", CONVERSATION, messages)
    return conversations, many


def answers_each(n: Any) -> int:
    return 1 if n is None else integer(1, MAX_N)("n", n)


def samplings(count: int, sampling: Any, options: Mapping[str, Any], n: int = 1) -> list[Sampling]:
    """One Sampling for each prompt. Keywords override `sampling`, and one seed becomes `seed + i * n`."""
    check_names(Sampling, options)
    given = sampling if isinstance(sampling, list | tuple) else [Sampling() if sampling is None else sampling]
    if not all(isinstance(one, Sampling) for one in given):
        raise refuse("sampling", "a jaxllm.Sampling, or a list with one for each prompt", sampling)
    each = given is sampling
    if each and len(given) != count:
        raise InvalidArgument(
            f"sampling has {len(given)} entries for {count} prompts; give one, or one for each", param="sampling"
        )
    merged = [replace(one, **options) if options else one for one in given] * (1 if each else count)
    return merged if each and "seed" not in options else [one.for_choice(i * n) for i, one in enumerate(merged)]
