"""Reads config.json, as any version of transformers wrote it: what all architectures share, and then each one's own."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.importing import import_installed
from jaxllm.models.quantization import read_quantization
from jaxllm.models.registry import ARCHITECTURES, MULTIMODAL, REGISTERED, architecture
from jaxllm.models.settings import require

log = logging.getLogger(__name__)

# Settings that change the result, each with the one value that is implemented.
_FIXED: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "configuration_files": [],
    "dual_chunk_attention_config": {},
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "per_layer_config": {},
    "pruned_heads": {},
    "rope_interleaved": False,
    "use_mrope": False,
}


def read_config(file: Callable[[str], Path | None]) -> ModelConfig:
    """`file(name)` gives the local path of one of the model's files, or None."""
    path = file("config.json")
    if path is None:
        raise InvalidArgument("the model has no config.json; give a Hugging Face model or a converted checkpoint")
    config = Settings.read(path)
    import_installed()
    model_type = _model_type(config)
    if model_type in MULTIMODAL and model_type not in REGISTERED:
        config, model_type = _text_model(config, MULTIMODAL[model_type]), MULTIMODAL[model_type]
    decoder = architecture(model_type, code := REGISTERED.get(model_type))
    read_quantization(file, decoder.quantized_with)  # to refuse a scheme before any weight is downloaded
    for key, value in _FIXED.items():
        require(config, key, value)
    if "AutoModelForCausalLM" in config.section("auto_map").values and not code:
        log.warning("%s names the model's own code in auto_map; jaxllm runs its built-in architecture instead", path)

    model = decoder.read_config(config)
    if code:
        from jaxllm.models.own import check_config

        check_config(code, model)
    dtype = config.text("dtype", config.text("torch_dtype", "")).removeprefix("torch.")
    ends = _end_tokens(config, Settings.read(file("generation_config.json")))
    if not ends and "eos_token_id" not in config.values:
        ends = decoder.default_eos_token_ids
    return replace(
        model,
        model_type=model_type,
        user_code=code,
        dtype=dtype if dtype in ("float32", "float16", "bfloat16") else None,
        eos_token_ids=tuple(end for end in ends if 0 <= end < model.vocab_size),
    )


def _model_type(config: Settings) -> str:
    """`architectures` names classes, such as GPT2LMHeadModel. They tell a language model from a classifier."""
    classes = [str(name) for name in config.get("architectures", [], list, "a list of class names")]
    families = [
        re.sub("(forcausallm|forconditionalgeneration|lmheadmodel|model)$", "", name.lower()) for name in classes
    ]
    model_type = config.text("model_type", families[0] if families else None).lower()
    types = sorted({*ARCHITECTURES, *MULTIMODAL, *REGISTERED})
    if model_type in REGISTERED:  # its classes may have any name, but not that of another task
        generates = any(not re.search("For(?!CausalLM|ConditionalGeneration)[A-Z]", name) for name in classes)
    else:
        generates = not {name.replace("_", "") for name in types}.isdisjoint(families)
    if model_type not in types or (classes and not generates):
        found = f"{classes[0]} (model_type {model_type})" if classes else model_type
        raise config.error(
            f"the architecture {found:.120} is not supported; use a causal language model of type {', '.join(types)}; "
            "or add your own with jaxllm.register, and give its file to each command and worker with --import"
        )
    return model_type


def _text_model(config: Settings, model_type: str) -> Settings:
    """The text model's part of a multimodal config, with what the whole says of its weights and its end tokens."""
    if not config.has("text_config"):
        raise config.wrong("text_config", f"the text model's settings, or set model_type to {model_type}")
    text = config.section("text_config").changed(final_logit_softcapping=None)  # transformers' whole model has no cap
    require(text, "model_type", model_type)
    shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings", "auto_map")
    return text.changed(**{key: config.values[key] for key in shared if config.has(key)})


def _end_tokens(*files: Settings) -> tuple[int, ...]:
    ends: list[int] = []
    expected = "a token id or a list of them"
    for settings in files:
        value = settings.get("eos_token_id", [], (int, float, list), expected)
        for end in value if isinstance(value, list) else [value]:
            if type(end) not in (int, float) or end % 1:
                raise settings.wrong("eos_token_id", expected)
            ends.append(int(end))
    return tuple(dict.fromkeys(ends))
