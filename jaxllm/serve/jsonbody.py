"""Reads JSON that a caller wrote: an HTTP body, a field of a gRPC request, or a line of a jobs file."""

import difflib
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.sampling import SAMPLING_NAMES

_MAX_FIELDS = 256

# Fields of OpenAI's API, and of other servers, that would change the result. Each has the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "bad_words", "lora"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("suffix", "grammar"), ("",)),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z", "repeat_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("min_tokens", "mirostat", "top_a", "no_repeat_ngram_size", "dry_multiplier"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "do_sample"), (True,)),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "documents", "prompt_embeds"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "regex", "allowed_token_ids", "logits_processors", "prompt_logprobs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "max_new_tokens", "max_output_tokens", "n_predict"), ()),
    "stop_sequences": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


def set_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the nulls, and read 8.0 as 8: many JSON writers have one kind of number."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in values.items()
        if value is not None
    }


def check_supported(values: Mapping[str, Any], known: Sequence[str], also_unsupported: Mapping[str, Any]) -> None:
    """Refuse a field that would change the result and cannot, or that misspells one. Other extras are harmless."""
    if len(values) > _MAX_FIELDS:
        raise InvalidArgument(f"the request has {len(values)} fields; give at most {_MAX_FIELDS}")
    known, unsupported = (*SAMPLING_NAMES, *known), {**_UNSUPPORTED, **also_unsupported}
    for name, value in values.items():
        if name in unsupported:
            if value not in unsupported[name]:
                raise InvalidArgument(
                    f"{name} is not supported here, got {reprlib.repr(value)}; leave it out", param=name
                )
        elif name not in known and (close := difflib.get_close_matches(name[:64].lower(), known, 1, 0.88)):
            raise InvalidArgument(f"unknown field {reprlib.repr(name)}; did you mean {close[0]}?", param=name)
