"""What an HTTP body and a line of a jobs file share: the sampling options, and what becomes of other fields."""

import dataclasses
import difflib
import reprlib
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PlainValidator, ValidationError, create_model, model_validator

from jaxllm.base.declare import check_field, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.sampling import SAMPLING_NAMES, Sampling
from jaxllm.text.messages import MAX_MESSAGES

_MAX_FIELDS = 256

# Fields of OpenAI's API, and of other servers, that would change the result. Each has the values that do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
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
    "verbosity": ("medium",),
    **dict.fromkeys(("moderation", "thinking_token_budget", "reasoning_budget", "repetition_detection"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "sampling_params"), ({},)),
    **dict.fromkeys(("watermarking", "return_prompt_text", "return_token_offsets", "return_weight_versions"), (False,)),
    **dict.fromkeys(("min_new_tokens", "dynatemp_range", "xtc_probability", "penalty_alpha", "n_probs"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("ebnf", "stop_regex", "lora_path"), ("",)),
    **dict.fromkeys(("stop_strings", "bad_words_ids", "suppress_tokens", "sequence_bias"), ([],)),
    **dict.fromkeys(("num_predict", "sampling_seed", "structural_tag", "custom_logit_processor"), ()),
    "num_return_sequences": (1,),
    "no_stop_trim": (False,),
    "top_n_sigma": (0, -1),
    "logprob_token_ids": ([],),
    "include_reasoning": (True,),
}

# What `messages` holds is checked with the template, which may have roles of its own. This is for the schema.
CONVERSATION_SCHEMA = {
    "type": "array",
    "maxItems": MAX_MESSAGES,
    "items": {
        "type": "object",
        "properties": {
            "role": {"type": "string"},
            "content": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}]},
            "tool_calls": {"type": "array", "items": {"type": "object"}},
        },
    },
}


def _declared(option: dataclasses.Field) -> tuple[Any, Any]:
    check = PlainValidator(partial(check_field, option), json_schema_input_type=option.type)
    return Annotated[Any, check], Field(None, description=option.metadata["help"])


_SamplingFields: Any = create_model(  # type: ignore[call-overload]
    "SamplingFields",
    __config__=ConfigDict(strict=True),
    **{option.name: _declared(option) for option in dataclasses.fields(Sampling)},
)


class Body(_SamplingFields):
    """Has a field for each option of `Sampling`, with that option's check. A subclass declares the rest.

    Give each of those a description that completes "x must be ...", since a refusal is worded from it. Give a list
    `fail_fast`, or a million wrong items make a million errors.
    """

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED
    # Clients send fields of their own, which are ignored, unless they look like one of these misspelt.
    spellings: ClassVar[tuple[str, ...]] = SAMPLING_NAMES

    enable_thinking: bool | None = Field(None, description="true or false")
    reasoning_effort: Literal["none"] | None = Field(None, description='"none", or left out')

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(cls, values, error.errors(include_url=False)[0]) from None

    def sampling_options(self) -> dict[str, Any]:
        """Those that were given."""
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(SAMPLING_NAMES)}

    def with_thinking(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The chat template's variables, with the two fields that switch thinking."""
        for name, thinks in (("enable_thinking", self.enable_thinking), ("reasoning_effort", False)):
            if getattr(self, name) is not None:
                template_kwargs = {"enable_thinking": thinks} | template_kwargs
                if template_kwargs["enable_thinking"] is not thinks:
                    raise InvalidArgument(f"{name} contradicts another enable_thinking; give one of them", param=name)
        return template_kwargs

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: dict[str, Any]) -> dict[str, Any]:
        if len(values) > _MAX_FIELDS:
            raise InvalidArgument(f"the request has {len(values)} fields; give at most {_MAX_FIELDS}")
        # Many JSON writers have one kind of number, and so write 8 as 8.0.
        values = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in without_nulls(values).items()
        }
        for name in [name for name in values if name in cls.unsupported or name not in cls.__pydantic_fields__]:
            if name in cls.unsupported:
                if values[name] not in cls.unsupported[name]:
                    raise not_supported(name, values[name])
            elif close := difflib.get_close_matches(name[:64].lower(), cls.spellings, 1, 0.88):
                raise InvalidArgument(f"unknown field {reprlib.repr(name)}; did you mean {close[0]}?", param=name)
        return cls.respell(values)

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turn a dialect's own ways to write a sampling option into those of `Sampling`."""
        return values


def without_nulls(value: Any) -> Any:
    """A null stands for a field that is left out."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def not_supported(name: str, value: Any) -> InvalidArgument:
    return InvalidArgument(f"{name} is not supported here, got {reprlib.repr(value)}; leave it out", param=name)


def _refusal(model: Any, value: Any, error: Any) -> InvalidArgument:
    """pydantic's error in our words: the path to the field, what it must be, and what it was."""
    if isinstance(ours := error.get("ctx", {}).get("error"), InvalidArgument):
        return ours
    path: list[str] = []
    expected = ""
    for key in error["loc"]:
        if isinstance(key, int):
            name, found = f"{'.'.join(path)}[{key}]", reprlib.repr(value[key])
            return InvalidArgument(f"{'.'.join(path)} must be {expected}, but {name} is {found}", param=name)
        if not (field := getattr(model, "model_fields", {}).get(key)):  # the key names a branch of a union
            break
        path.append(key)
        model, value, expected = field.annotation, value.get(key), field.description
    return refuse(".".join(path), expected, value)
