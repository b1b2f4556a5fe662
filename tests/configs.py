"""The sizes of models too large to load."""

import json
import tempfile
from pathlib import Path

from jaxllm.models.hf_config import read_config

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
LLAMA_3_70B = LLAMA_3_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
BLOOM_176B = {"model_type": "bloom", "vocab_size": 250880, "n_embed": 14336, "n_layer": 70, "num_attention_heads": 112}


def _sized(model_type, vocab, hidden, mlp, layers, heads, kv_heads, **others):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = zip(names.split(), (vocab, hidden, mlp, layers, heads, kv_heads), strict=True)
    return {"model_type": model_type, **{name: size for name, size in sizes if size}, **others}


QWEN3_30B = _sized("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128, norm_topk_prob=True, rope_theta=1e6)
QWEN3_30B |= {
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
    "sliding_window": None,
}
GPT_OSS_120B = _sized("gpt_oss", 201088, 2880, 2880, 36, 64, 8, quantization_config={"quant_method": "mxfp4"})
GPT_OSS_120B["rope_scaling"] = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
GPT_OSS_120B["rope_scaling"]["original_max_position_embeddings"] = 4096
GEMMA_3_4B = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}  # most sizes are left out
GEMMA_3_4B["text_config"] = _sized("gemma3_text", 0, 2560, 10240, 34, 0, 0, sliding_window=1024)
GEMMA_3_4B["text_config"]["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
PHI_4_MINI = _sized("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True)
PHI_4_MINI |= {"max_position_embeddings": 131072, "sliding_window": 262144}
PHI_4_MINI["rope_scaling"] = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [*range(1, 49)]}  # made up
PUBLISHED = {  # each with its count of parameters
    "Qwen3-30B-A3B": (QWEN3_30B, 30_532_122_624),
    "Qwen3-235B-A22B": (
        QWEN3_30B | _sized("qwen3_moe", 0, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536),
        235_093_634_560,
    ),
    "gpt-oss-120b": (GPT_OSS_120B, 116_829_156_672),
    "gpt-oss-20b": (GPT_OSS_120B | {"num_hidden_layers": 24, "num_local_experts": 32}, 20_914_757_184),
    "Mixtral-8x7B": (_sized("mixtral", 32000, 4096, 14336, 32, 32, 8, sliding_window=None), 46_702_792_704),
    "granite-3.1-3b-a800m": (
        _sized("granitemoe", 49155, 1536, 512, 32, 24, 8, num_local_experts=40, tie_word_embeddings=True),
        3_298_793_472,
    ),
    "granite-3.1-8b": (_sized("granite", 49155, 4096, 12800, 40, 32, 8, tie_word_embeddings=True), 8_170_848_256),
    "gemma-2-9b": (_sized("gemma2", 256000, 3584, 14336, 42, 16, 8), 9_241_705_984),
    "gemma-3-1b": (_sized("gemma3_text", 262144, 1152, 6912, 26, 4, 1, sliding_window=512), 999_885_952),
    "gemma-3-4b, text": (GEMMA_3_4B, 3_880_263_168),
    "phi-4": (_sized("phi3", 100352, 5120, 17920, 40, 40, 10, rope_theta=250000), 14_659_507_200),
    "Phi-4-mini": (PHI_4_MINI, 3_836_021_760),
    "SmolLM3-3B": (_sized("smollm3", 128256, 2048, 11008, 36, 16, 4, rope_theta=5e6), 3_075_098_624),
    "OLMo-2-7B": (_sized("olmo2", 100352, 4096, 11008, 32, 32, 32, rope_theta=500000), 7_298_617_344),
    "gpt-neox-20b": (_sized("gpt_neox", 50432, 6144, 24576, 44, 64, 0, hidden_act="gelu_fast"), 20_554_567_680),
}


def config_of(settings):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(settings))
        return read_config(lambda name: path if name == path.name else None)
