"""Writes samples/ with llama.cpp's converter and quantizer: python -m tests.weights.gguf.make_samples LLAMA_CPP_FOLDER

It needs the `bench` extra. Only the mixed sample has a tokenizer.
"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.oracle import reference
from tests.weights.gguf.originals import CONFIGS, MIXED, MIXED_CONFIG, SAMPLES, write_original

# Layers differ, and so do the tensors that are fused.
TYPES = {
    "token_embd": "Q6_K",
    **{"0.attn_q": "Q4_0", "0.attn_k": "Q8_0", "0.attn_v": "BF16", "0.attn_output": "Q4_1"},
    **{"0.ffn_gate": "Q2_K", "0.ffn_up": "Q3_K", "0.ffn_down": "Q4_K"},
    **{"1.attn_q": "Q5_0", "1.attn_k": "Q5_1", "1.attn_v": "F16", "1.attn_output": "Q5_K"},
    **{"1.ffn_gate": "Q4_K", "1.ffn_up": "IQ4_XS", "1.ffn_down": "Q4_0"},
}


def published(original, folder):
    """Under the names that the family has on the hub, which the converter expects."""
    loaded = reference(original)
    fresh = type(loaded)(loaded.config)
    fresh.load_state_dict(loaded.state_dict())
    fresh.save_pretrained(folder)
    config = json.loads((original / "config.json").read_text()) | {"architectures": [type(fresh).__name__]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def change(folder, name):
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if name == "mistral-3":
        config = {
            "model_type": "mistral3",
            "architectures": ["Mistral3ForConditionalGeneration"],
            "text_config": config,
        }
        del config["text_config"]["architectures"]
        tensors = {f"language_model.{key}": values for key, values in tensors.items()}
    if name == "gpt_oss-mxfp4":
        config["quantization_config"] = {"quant_method": "mxfp4"}
        for key in [key for key, values in tensors.items() if values.ndim == 3]:
            codes = (tensors.pop(key).swapaxes(1, 2) * 16).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
            blocks = np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4).reshape(*codes.shape[:2], -1, 16)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": np.full(blocks.shape[:3], 123, np.uint8)}
    if name == "gpt_neox":  # transformers 5 renames rotary_pct, so the converter must read the file for itself
        config |= {"model_type": "as written", "layer_norm_eps": 1e-5, "max_position_embeddings": 2048}
    if name == "gemma3_text":  # the converter counts the tokens here
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * 40}, "added_tokens": []}))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def convert(folder, target, *flags):
    import convert_hf_to_gguf

    kind = "bf16" if target.stem == "olmo2" else "f32" if target.stem == "gpt2" else "f16"
    sys.argv[1:] = [str(folder), "--outfile", str(target), "--outtype", kind, "--model-name", "tiny", *flags]
    convert_hf_to_gguf.main()


def quantize(source, target):
    import gguf
    import llama_cpp as api

    class Override(ctypes.Structure):
        _fields_ = ("pattern", ctypes.c_char_p), ("type", ctypes.c_int)

    pairs = [(f"{name}.weight".encode(), gguf.GGMLQuantizationType[kind]) for name, kind in TYPES.items()]
    overrides, settings = (Override * (len(pairs) + 1))(*pairs), api.llama_model_quantize_default_params()
    settings.ftype, settings.tt_overrides = (
        api.LLAMA_FTYPE_MOSTLY_Q4_K_M,
        ctypes.cast(overrides, type(settings.tt_overrides)),
    )
    assert not api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings))


def main(llama_cpp, work):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    from conversion import get_model_class
    from conversion.base import TextModel

    mixed = tiny.write_model(work / "mixed", MIXED_CONFIG | {"architectures": ["LlamaForCausalLM"]})
    with patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"):  # it knows tokenizers by a checksum
        convert(mixed, work / "mixed.gguf")
    quantize(work / "mixed.gguf", MIXED)
    for name in CONFIGS:
        folder = published(write_original(work / name / "original", name), work / name / "published")
        family = get_model_class("LlamaForCausalLM" if name == "mistral-3" else _class_of(folder))
        change(folder, name)
        with patch.object(family, "set_vocab", TextModel._set_vocab_none):
            convert(folder, SAMPLES / f"{name}.gguf", *["--" + flag for flag in name.split("--")[1:]])


def _class_of(folder):
    return json.loads((folder / "config.json").read_text())["architectures"][0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
