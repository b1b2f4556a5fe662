"""The same weights as GGUF files, for llama.cpp: python -m benchmarks.gguf_files 135m Q8_0"""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np
from tokenizers import Tokenizer

from benchmarks.llamacpp import quantize_file
from benchmarks.models import MODELS, model_folder
from benchmarks.random_model import CACHE
from jaxllm.models.config import ModelConfig
from jaxllm.models.granite import GraniteConfig
from jaxllm.models.hf_config import read_config
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice


def gguf_file(model: str, kind: str) -> Path:
    """The model as F16, or as one of llama.cpp's quantized kinds, made on first use."""
    path = CACHE / f"{model}-{kind}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if kind == "F16":
            _write(model_folder(model), partial)
        else:
            quantize_file(gguf_file(model, "F16"), partial, kind)
        partial.rename(path)
    return path


def _write(folder: Path, path: Path) -> None:
    source = open_source(folder)
    config = read_config(source.file)
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, config)
    _add_tokenizer(writer, folder, config)
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if config.mixture else gguf.MODEL_ARCH.LLAMA
    renamed = gguf.TensorNameMap(architecture, config.num_hidden_layers)
    # Within a head, transformers rotates row i with row i + head_dim / 2, and llama.cpp rotates neighbours.
    paired = np.arange(config.head_dim).reshape(2, -1).ravel(order="F")
    for name in source.names():
        shape = source.info(name).shape
        values = source.read(Slice(name, range(math.prod(shape[:-1]) if shape[1:] else shape[0]))).reshape(shape)
        values = values.astype(np.float16 if shape[1:] and ".router." not in name else np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            values = values[np.add.outer(np.arange(0, len(values), config.head_dim), paired).ravel()]
        if ".input_linear." in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half))
        else:
            writer.add_tensor(f"{renamed.get_name(name.removesuffix('.weight'))}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    assert config.rope
    keys = gguf.Keys
    for key, count in {
        keys.LLM.VOCAB_SIZE: config.vocab_size,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Rope.DIMENSION_COUNT: config.head_dim,
    }.items():
        writer.add_uint32(key.format(arch=config.model_type), count)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope.frequencies[-1] ** (config.head_dim / (2 - config.head_dim)))
    if config.mixture:
        writer.add_expert_count(config.mixture.experts)
        writer.add_expert_used_count(config.mixture.chosen)
    if isinstance(config, GraniteConfig):
        writer.add_attention_scale(config.score_scale)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: ModelConfig) -> None:
    if not (folder / "tokenizer.json").exists():
        return writer.add_tokenizer_model("none")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added, kinds = tokenizer.get_added_tokens_decoder(), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact" if config.mixture else "smollm")
    writer.add_token_list([tokenizer.id_to_token(id) for id in range(config.vocab_size)])
    writer.add_token_types([kinds.CONTROL if id in added else kinds.NORMAL for id in range(config.vocab_size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("kind", help="such as F16, Q8_0, Q4_0 or Q4_K_M")
    print(gguf_file(**vars(parser.parse_args())))
