"""Reads config.json, as any version of transformers wrote it, into a ModelConfig."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.rope import read_rope

log = logging.getLogger(__name__)

MAX_LAYERS = 4096
MAX_HEAD_DIM = 4096

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Settings that change the result, each with the one value that is implemented.
FIXED = {
    "add_cross_attention": False,
    "dual_chunk_attention_config": {},
    "is_causal": True,
    "is_encoder_decoder": False,
    "layer_norm_elementwise_affine": True,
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
    reader = READERS[_model_type(config)]
    _refuse_quantized(config, file)
    for key, value in FIXED.items():
        if config.has(key) and config.values[key] != value:
            raise config.wrong(key, f"{str(value).lower()} (nothing else is implemented)")
    if "AutoModelForCausalLM" in config.section("auto_map").values:
        log.warning("%s names the model's own code in auto_map; jaxllm runs its built-in architecture instead", path)

    model = reader(config)
    dtype = config.text("dtype", config.text("torch_dtype", "")).removeprefix("torch.")
    ends = _end_tokens(config, Settings.read(file("generation_config.json"))) or model.eos_token_ids
    ends = tuple(end for end in ends if 0 <= end < model.vocab_size)
    return replace(model, dtype=dtype if dtype in ("float32", "float16", "bfloat16") else None, eos_token_ids=ends)


def _model_type(config: Settings) -> str:
    classes = [str(name) for name in config.get("architectures", [], list, "a list of class names")]
    families = [name.lower().removesuffix("forcausallm").removesuffix("model") for name in classes]
    model_type = config.text("model_type", families[0] if families else None).lower()
    if model_type not in READERS or (families and not READERS.keys() & families):
        found = f"{classes[0]} (model_type {model_type})" if classes else model_type
        raise config.error(
            f"the architecture {found:.120} is not supported; use a causal language model of type {', '.join(READERS)}"
        )
    return model_type


def _refuse_quantized(config: Settings, file: Callable[[str], Path | None]) -> None:
    way_out = "use the original, unquantized model with --quantize int8 or int4"
    for key in ("quantization_config", "compression_config", "quantization"):
        if scheme := config.values.get(key):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            name = str(method).upper() if method else "another tool"
            raise config.error(f"{key} says that the weights were quantized with {name:.40}; {way_out}")
    # Early GPTQ and AWQ models say so only in a file of their own.
    for filename, name in (("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")):
        if path := file(filename):
            raise InvalidArgument(f"{path} says that the weights were quantized with {name}; {way_out}")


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


def _default_end(config: Settings) -> tuple[int, ...]:
    return () if "eos_token_id" in config.values else (2,)


def _activation(config: Settings, key: str, default: str) -> str:
    name = config.text(key, default)
    if name not in ACTIVATIONS:
        raise config.wrong(key, f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _head_dim(config: Settings, hidden: int, heads: int) -> int:
    if hidden % heads or hidden // heads > MAX_HEAD_DIM:
        raise config.error(f"a hidden size of {hidden} cannot be split into {heads} attention heads; check both")
    return hidden // heads


def _windows(config: Settings, layers: int, enabled: bool = True, first: int = 0) -> tuple[int, ...]:
    """Layers from `first` on slide, unless layer_types lists them. A null window is none; a missing one is 4096."""
    enabled = enabled and config.values.get("sliding_window", 4096) is not None
    window = config.size("sliding_window", 4096) if enabled else 0
    if not config.has("layer_types"):
        return tuple(window if layer >= first else 0 for layer in range(layers))
    expected = f"a list of {layers} entries, each full_attention or sliding_attention"
    kinds = config.get("layer_types", None, list, expected)
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.wrong("layer_types", expected)
    if "sliding_attention" in kinds and not window:
        raise config.error(
            "layer_types has sliding_attention, but there is no window; set sliding_window and enable it"
        )
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _llama_family(
    config: Settings, model_type: str, positions: int, kv_heads: int | None = None, head_dim: int | None = None
) -> ModelConfig:
    """What Llama and its descendants share. The arguments are the architecture's defaults."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layers = config.size("num_hidden_layers", most=MAX_LAYERS)
    kv_heads = config.size(
        "num_key_value_heads", heads if "num_key_value_heads" in config.values else kv_heads or heads
    )
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim is None and not config.has("head_dim"):
        head_dim = _head_dim(config, hidden, heads)
    head_dim = config.size("head_dim", head_dim, most=MAX_HEAD_DIM)
    rope, positions = read_rope(config, head_dim, config.size("max_position_embeddings", positions))
    return ModelConfig(
        model_type=model_type,
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        embedding_size=hidden,
        intermediate_size=config.size("intermediate_size"),
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=positions,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=_activation(config, "hidden_act", "silu"),
        gated_mlp=True,
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
        windows=(0,) * layers,
        rope=rope,
    )


def _llama(config: Settings) -> ModelConfig:
    model = _llama_family(config, "llama", positions=config.size("max_sequence_length", 2048))
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    return replace(model, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias, eos_token_ids=_default_end(config))


def _mistral(config: Settings) -> ModelConfig:
    model = _llama_family(config, "mistral", positions=131072, kv_heads=8)
    return replace(model, windows=_windows(config, model.num_hidden_layers), eos_token_ids=_default_end(config))


def _qwen_windows(config: Settings, layers: int) -> tuple[int, ...]:
    first = config.size("max_window_layers", 28, least=0)
    return _windows(config, layers, config.flag("use_sliding_window", False), first)


def _qwen2(config: Settings) -> ModelConfig:
    model = _llama_family(config, "qwen2", positions=32768, kv_heads=32)
    return replace(model, qkv_bias=True, windows=_qwen_windows(config, model.num_hidden_layers))


def _qwen3(config: Settings) -> ModelConfig:
    model = _llama_family(config, "qwen3", positions=32768, kv_heads=32, head_dim=128)
    bias, windows = config.flag("attention_bias", False), _qwen_windows(config, model.num_hidden_layers)
    return replace(model, qk_norm=True, qkv_bias=bias, out_bias=bias, windows=windows)


def _gpt_family(config: Settings, model_type: str, hidden: int, layers: int, heads: int, bias: bool) -> ModelConfig:
    """What BLOOM and OPT share: a key for every head, a plain MLP, and no RoPE."""
    return ModelConfig(
        model_type=model_type,
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        embedding_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=_head_dim(config, hidden, heads),
        max_position_embeddings=2048,
        norm_eps=1e-5,
        activation="gelu_tanh",
        gated_mlp=False,
        tie_word_embeddings=config.flag("tie_word_embeddings", True),
        windows=(0,) * layers,
        eos_token_ids=_default_end(config),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
    )


def _bloom(config: Settings) -> ModelConfig:
    if config.flag("slow_but_exact", False) and config.size("pretraining_tp", 1) > 1:
        raise config.wrong("slow_but_exact", "false (with it, transformers leaves out two biases of each layer)")
    hidden = config.size("n_embed" if config.has("n_embed") else "hidden_size")
    layers = config.size("num_hidden_layers" if config.has("num_hidden_layers") else "n_layer", most=MAX_LAYERS)
    heads = config.size("num_attention_heads" if config.has("num_attention_heads") else "n_head")
    return replace(
        _gpt_family(config, "bloom", hidden, layers, heads, bias=True),
        alibi=True,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        residual_from_norm=config.flag("apply_residual_connection_post_layernorm", False),
    )


def _opt(config: Settings) -> ModelConfig:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    layers = config.size("num_hidden_layers", most=MAX_LAYERS)
    norm_first = config.flag("do_layer_norm_before", True)
    return replace(
        _gpt_family(config, "opt", hidden, layers, heads, bias=config.flag("enable_bias", True)),
        embedding_size=config.size("word_embed_proj_dim", hidden),
        intermediate_size=config.size("ffn_dim"),
        max_position_embeddings=config.size("max_position_embeddings", 2048),
        activation=_activation(config, "activation_function", "relu"),
        norm_first=norm_first,
        final_norm=norm_first and not config.flag("_remove_final_layer_norm", False),
    )


READERS: dict[str, Callable[[Settings], ModelConfig]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "bloom": _bloom,
    "opt": _opt,
}
