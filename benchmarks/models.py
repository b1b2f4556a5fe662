"""The models and formats that are compared."""

import subprocess
import sys
from pathlib import Path

import jax
from huggingface_hub import snapshot_download

import jaxllm
from benchmarks.random_model import CACHE, random_model
from jaxllm.weights.checkpoint import MANIFEST

MODELS = {
    "135m": "SmolLM2-135M-Instruct",
    "360m": "SmolLM2-360M-Instruct",
    "1.7b": "SmolLM2-1.7B-Instruct",
    "moe": "granite-3.1-1b-a400m-instruct",
    "1b": "Llama-3.2-1B, random weights",
    "tiny": "A tiny Llama, random weights",
}
RANDOM = ("1b", "tiny")
FORMATS = {"int8": "Q8_0", "int4": "Q4_0", "bfloat16": "F16"}  # ours, and its peer in llama.cpp
CALIBRATED = "int4-calibrated"


def model_folder(model: str) -> Path:
    if model in RANDOM:
        return random_model(model)
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    owner = "ibm-granite" if model == "moe" else "HuggingFaceTB"
    return Path(snapshot_download(f"{owner}/{MODELS[model]}", allow_patterns=files))


def convert_command(model: str, format: str) -> list[str | Path]:
    flags = ["--quantize", "int4", "--calibrate"] if format == CALIBRATED else ["--quantize", format]
    return [sys.executable, "-m", "jaxllm", "convert", model_folder(model), CACHE / f"{model}-{format}", *flags]


def checkpoint(model: str, format: str) -> Path:
    """Converted once, so that a process with one core need not quantize it."""
    if not ((folder := CACHE / f"{model}-{format}") / MANIFEST).exists():
        subprocess.run(convert_command(model, format), check=True, stdout=sys.stderr)
    return folder


def stored(model: str, format: str) -> Path:
    return model_folder(model) if format == "bfloat16" else checkpoint(model, format)


def load(model: str, format: str, **options: object) -> jaxllm.LLM:
    """Speculation is off unless asked for: a forced output repeats itself, which would flatter lookups."""
    return jaxllm.LLM(stored(model, format), **{"speculate": False} | options)


def weight_bytes(llm: jaxllm.LLM) -> int:
    """As held in memory, padding included."""
    return sum(array.nbytes for array in jax.tree.leaves(llm._runner.params))
