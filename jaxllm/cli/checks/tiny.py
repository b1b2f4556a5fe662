"""Tiny models with random weights. Their heads and tiles are as wide as a real model's, so the same kernels run."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxllm.base.arrays import named_dtype
from jaxllm.models.hf_config import read_config
from jaxllm.models.registry import build_model
from jaxllm.weights.declared import declared_tensors

_SIZES = {"vocab_size": 1024, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"num_key_value_heads": 2, "intermediate_size": 1024, "max_position_embeddings": 4096}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
TINY: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", **_LLAMA},
    "bloom": {"model_type": "bloom", **_SIZES},
    "mixture": {"model_type": "qwen3_moe", **_LLAMA, **_EXPERTS, "head_dim": 128},
}


def write_config(folder: Path, settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that the folder then needs."""
    path = folder / "config.json"
    path.write_text(json.dumps(settings | {"torch_dtype": "bfloat16"}))
    model = build_model(read_config(lambda name: path if name == path.name else None))
    return {tensor.saved_name: tensor.saved_shape for tensor in declared_tensors(model).values()}


def write_tiny(folder: Path, name: str) -> None:
    rng, tensors = np.random.default_rng(0), {}
    for tensor, shape in write_config(folder, TINY[name]).items():
        values = rng.standard_normal(shape, np.float32)
        values = values * shape[-1] ** -0.5 if shape[1:] else 0.1 * values + (not tensor.endswith("bias"))
        tensors[tensor] = values.astype(named_dtype("bfloat16"))
    save_file(tensors, folder / "model.safetensors")
