"""Write a Llama with random bfloat16 weights as a Hugging Face folder: python -m benchmarks.random_model 1b DIR"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxllm" / "benchmarks"
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "tiny": (128, 256, 4, 4, 2, 512),
    "300m": (1024, 3072, 22, 16, 8, 8192),  # splits evenly, and the embeddings are 6% of it
    "1b": (2048, 8192, 16, 32, 8, 128256),  # Llama-3.2-1B
    "8b": (4096, 14336, 32, 32, 8, 128256),  # Llama-3-8B
}
_POOL = 1 << 24


def random_model(shape: str, folder: Path | None = None) -> Path:
    """The model's folder, by default in the cache. It is written unless it is there already. It has no tokenizer."""
    folder = Path(folder or CACHE / f"random-{shape}")
    config = dict(zip(_SIZES.split(), SHAPES[shape], strict=True)) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": shape == "1b",
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    marker, text = folder / "config.json", json.dumps(config, indent=2)
    if marker.exists():
        if marker.read_text() != text:
            raise SystemExit(f"{folder} holds another model; remove it, or name another folder")
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    _write_weights(folder / "model.safetensors", dict(_tensors(config)), config["hidden_size"] ** -0.5)
    marker.write_text(text)  # last, so that an interrupted run starts again
    return folder


def _tensors(config: dict) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, mlp, layers, heads, kv_heads, vocab = (config[name] for name in _SIZES.split())
    kv = hidden // heads * kv_heads
    block = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    yield "model.embed_tokens.weight", (vocab, hidden)
    for layer in range(layers):
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in block.items())
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (vocab, hidden)


def safetensors_header(shapes: dict[str, tuple[int, ...]]) -> tuple[bytes, int]:
    """What comes before some bfloat16 tensors in their file, and their size. The library wants them all in memory."""
    entries: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, end


def _write_weights(path: Path, shapes: dict[str, tuple[int, ...]], deviation: float) -> None:
    header, end = safetensors_header(shapes)
    rng = np.random.default_rng(0)
    # Drawing billions of numbers takes minutes. Runs cut from random places of one pool do as well.
    pool = _bfloat16(rng.standard_normal(min(_POOL, end), np.float32) * deviation)
    run = len(pool) // 16
    with path.open("wb") as file:
        file.write(header)
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(_bfloat16(np.ones(shape, np.float32)).data)
                continue
            for left in range(math.prod(shape), 0, -run):
                start = rng.integers(len(pool) - run)
                file.write(pool[start : start + min(left, run)].data)


def _bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype("<u2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", nargs="?", type=Path, help=f"by default under {CACHE}")
    arguments = parser.parse_args()
    print(random_model(arguments.shape, arguments.folder))
