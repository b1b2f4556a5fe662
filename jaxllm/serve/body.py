"""What an HTTP body and a line of a jobs file share: the options of an answer, and those that we lack."""

import dataclasses
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, PlainValidator, create_model

from jaxllm.base.declare import check_field
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.sampling import SAMPLING_NAMES, STRUCTURES, Sampling
from jaxllm.serve.fields import AnyObject, Fields, Flag, Unsupported, shown_as, without_nulls
from jaxllm.serve.structures import Structure, from_format, from_vllm
from jaxllm.text.messages import MAX_MESSAGES
from jaxllm.text.tools import Tools, read_tools

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = "one of " + ", ".join(get_args(Effort))
SPELLINGS = tuple(name for name in SAMPLING_NAMES if name not in STRUCTURES)  # "choice" is a common column

# Fields of OpenAI's API, and of other servers, that would change the result. Each has the values that do not.
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("functions", "bad_words", "lora"), ([],)),
    "function_call": ("none", "auto"),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z", "repeat_penalty", "num_beams"), (1,)),
    **dict.fromkeys(("mirostat", "top_a", "no_repeat_ngram_size", "dry_multiplier"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "do_sample"), (True,)),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "documents", "prompt_embeds"), ()),
    **dict.fromkeys(("guided_whitespace_pattern", "allowed_token_ids", "logits_processors", "prompt_logprobs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "max_new_tokens", "max_output_tokens", "n_predict"), ()),
    "stop_sequences": ([],),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("moderation", "thinking_token_budget", "reasoning_budget", "repetition_detection"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "sampling_params"), ({},)),
    **dict.fromkeys(("watermarking", "return_prompt_text", "return_token_offsets", "return_weight_versions"), (False,)),
    **dict.fromkeys(("min_new_tokens", "dynatemp_range", "xtc_probability", "penalty_alpha", "n_probs"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("suffix", "ebnf", "stop_regex", "lora_path"), ("",)),
    **dict.fromkeys(("stop_strings", "bad_words_ids", "suppress_tokens", "sequence_bias"), ([],)),
    **dict.fromkeys(("num_predict", "sampling_seed", "structural_tag", "custom_logit_processor"), ()),
    "num_return_sequences": (1,),
    "no_stop_trim": (False,),
    "top_n_sigma": (0, -1),
    "logprob_token_ids": ([],),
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


class Body(Fields, _SamplingFields):
    """Has a field for each option of `Sampling`, with that option's check. A subclass declares the rest."""

    unsupported = UNSUPPORTED
    spellings = SPELLINGS

    enable_thinking: bool | None = Field(None, description="true or false")

    def sampling_options(self) -> dict[str, Any]:
        """Those that were given."""
        options = {name: getattr(self, name) for name in self.model_fields_set.intersection(SAMPLING_NAMES)}
        given = [Structure(name, name, options[name]) for name in STRUCTURES if name in options]
        if len(given := given + self.structures()) > 1:
            names = " and ".join(one.field for one in given)
            raise InvalidArgument(f"{names} exclude each other; give one of them", param=given[-1].field)
        return options | {one.option: one.value for one in given}

    def structures(self) -> list[Structure]:
        """Those that are asked for in the dialect's own way."""
        return []

    def thinking_switches(self) -> dict[str, bool | None]:
        """What each of the fields that switch thinking says."""
        return {"enable_thinking": self.enable_thinking}

    def effort(self) -> Effort | None:
        return None

    def with_thinking(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The chat template's variables, with the switch for thinking and its effort."""
        if (effort := self.effort()) not in (None, "none"):
            template_kwargs = {"reasoning_effort": effort} | template_kwargs
        for name, thinks in without_nulls(self.thinking_switches()).items():
            template_kwargs = {"enable_thinking": thinks} | template_kwargs
            if template_kwargs["enable_thinking"] is not thinks:
                raise InvalidArgument(f"{name} contradicts another enable_thinking; give one of them", param=name)
        return template_kwargs

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if (name, value) != ("grammar", "")}


class OpenAIOptions(Body):
    """OpenAI's ways to ask for tools, structures and reasoning, and those that vLLM adds."""

    tools: Annotated[Any, shown_as(list[dict])] = None
    tool_choice: Annotated[Any, shown_as(str | dict)] = None
    parallel_tool_calls: Flag = True
    response_format: AnyObject = Field(default_factory=dict)
    structured_outputs: AnyObject = Field(default_factory=dict)
    guided_json: Annotated[Any, shown_as(str | dict)] = None
    guided_regex: str | None = Field(None, description="a string")
    guided_choice: Annotated[Any, shown_as(list[str])] = None
    guided_grammar: str | None = Field(None, description="a string")
    reasoning_effort: Effort | None = Field(None, description=EFFORTS)

    def offered(self) -> Tools | None:
        return read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)

    def structures(self) -> list[Structure]:
        guided = {key: getattr(self, f"guided_{key}") for key in ("json", "regex", "choice", "grammar")}
        return [
            *from_format(self.response_format, "response_format"),
            *from_vllm(self.structured_outputs, "structured_outputs."),
            *from_vllm(without_nulls(guided), "guided_"),
        ]

    def thinking_switches(self) -> dict[str, bool | None]:
        return super().thinking_switches() | {"reasoning_effort": thinks_at(self.reasoning_effort)}

    def effort(self) -> Effort | None:
        return self.reasoning_effort


def thinks_at(effort: Effort | None) -> bool | None:
    return None if effort is None else effort != "none"
