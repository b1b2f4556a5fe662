"""For each of llama.cpp's architectures: transformers' names for its tensors, and what the converter did to them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxllm.base.errors import InvalidArgument


@dataclass(frozen=True)
class Family:
    model_type: str
    names: Mapping[str, str]  # by the file's, less .weight or .bias. Each {} is a number: the layer, then the expert
    paired_rotation: bool = False  # in each query and key head, the rows that turn together were made neighbours
    qkv_by_head: bool = False  # transformers has q, k and v head by head, and the file one after another
    alternating_gate: bool = False  # transformers has the rows of an expert's gate and up projections take turns
    norm_shift: float = 0  # was added to the weights of every norm


def _names(prefix: str, layers: str, outside: Mapping[str, str], inside: Mapping[str, str]) -> dict[str, str]:
    return {
        "output": "lm_head",
        **{name: prefix + own for name, own in outside.items()},
        **{"blk.{}." + name: f"{prefix}{layers}.{{}}.{own}" for name, own in inside.items()},
    }


def _like_llama(**changes: str) -> dict[str, str]:
    inside = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
        "ffn_gate.{}": "mlp.experts.{}.w1",  # Mixtral's first files have a tensor for each expert
        "ffn_down.{}": "mlp.experts.{}.w2",
        "ffn_up.{}": "mlp.experts.{}.w3",
    }
    return _names("model.", "layers", {"token_embd": "embed_tokens", "output_norm": "norm"}, inside | changes)


def _like_gpt(prefix: str, layers: str, outside: Mapping[str, str], *inside: str) -> dict[str, str]:
    order = "attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down"
    return _names(prefix, layers, outside, dict(zip(order, inside, strict=True)))


_LLAMA = Family("llama", _like_llama(), paired_rotation=True)
_GEMMA = Family("gemma2", _like_llama(ffn_norm="pre_feedforward_layernorm"), norm_shift=1)
_GRANITE = _like_llama(
    ffn_gate_inp="block_sparse_moe.router",
    ffn_gate_up_exps="block_sparse_moe.experts.gate_up_proj",
    ffn_down_exps="block_sparse_moe.experts.down_proj",
)
_NEOX = _like_gpt(
    *("gpt_neox.", "layers", {"token_embd": "embed_in", "output_norm": "final_layer_norm"}),
    *("input_layernorm", "attention.query_key_value", "attention.dense"),
    *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
)
_BLOOM = _like_gpt(
    *("transformer.", "h"),
    {"token_embd": "word_embeddings", "token_embd_norm": "word_embeddings_layernorm", "output_norm": "ln_f"},
    *("input_layernorm", "self_attention.query_key_value", "self_attention.dense"),
    *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
)
_GPT2 = _like_gpt(
    *("transformer.", "h", {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}),
    *("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"),
)
FAMILIES = {
    "bloom": Family("bloom", _BLOOM, qkv_by_head=True),
    "gemma2": _GEMMA,
    "gemma3": replace(_GEMMA, model_type="gemma3_text"),
    "gpt-oss": Family(
        "gpt_oss", _like_llama(ffn_gate_inp="mlp.router", attn_sinks="self_attn.sinks"), alternating_gate=True
    ),
    "gpt2": Family("gpt2", _GPT2),
    "gptneox": Family("gpt_neox", _NEOX, qkv_by_head=True),
    "granite": Family("granite", _GRANITE, paired_rotation=True),
    "granitemoe": Family("granite", _GRANITE, paired_rotation=True),
    "llama": _LLAMA,
    "mistral3": replace(_LLAMA, model_type="mistral"),
    "olmo2": Family("olmo2", _like_llama()),
    "phi3": Family("phi3", _like_llama(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")),
    "qwen2": Family("qwen2", _like_llama()),
    "qwen3": Family("qwen3", _like_llama()),
    "qwen3moe": Family("qwen3_moe", _like_llama()),
    "smollm3": replace(_LLAMA, model_type="smollm3"),
}
_WITH_EXPERTS = {"llama": "mixtral", "mistral": "mixtral", "granite": "granitemoe"}


def read_family(metadata: Mapping[str, object], where: str) -> Family:
    if (kind := metadata.get("general.type", "model")) in ("adapter", "mmproj", "imatrix"):
        raise InvalidArgument(f"{where} holds an {kind}, not a language model; give the model's own GGUF file")
    architecture = str(metadata.get("general.architecture"))
    if architecture not in FAMILIES:
        raise InvalidArgument(
            f"{where}: the architecture {architecture:.60} is not supported; use a GGUF file of {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture]
    if metadata.get(f"{architecture}.expert_count"):
        return replace(family, model_type=_WITH_EXPERTS.get(family.model_type, family.model_type))
    return family
