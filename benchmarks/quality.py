"""How far a model's predictions are from those of the float32 model, on text that comes with Python."""

import argparse
import functools
import inspect
import platform
import shlex
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

import jaxllm
from benchmarks.models import FORMATS, load, model_folder, weight_bytes
from benchmarks.random_model import CACHE
from jaxllm.base.host import usable_cores

PASSAGE_TOKENS = 512


def texts() -> list[str]:
    """Two of prose and two of code."""
    return [topics["objects"], topics["execmodel"], *map(inspect.getsource, (argparse.HelpFormatter, shlex))]


def passages(llm: jaxllm.LLM) -> list[list[int]]:
    ids = [llm.tokenize(text)[:PASSAGE_TOKENS] for text in texts()]
    assert all(len(passage) == PASSAGE_TOKENS for passage in ids)
    return ids


@functools.cache
def reference(model: str) -> tuple[list[list[int]], np.ndarray]:
    """The passages, and the float32 model's log-probabilities [passages, tokens, vocab]. Kept between runs."""
    path = CACHE / f"{model}-float32-python{platform.python_version()}.npz"
    if not path.exists():
        with jaxllm.LLM(model_folder(model), dtype="float32", kv_cache_tokens=2 * PASSAGE_TOKENS) as llm:
            ids = passages(llm)
            logprobs = np.stack([log_softmax(llm.logits(passage)) for passage in ids])
        CACHE.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".partial").open("wb") as file:
            np.savez(file, ids=ids, logprobs=logprobs)
        path.with_suffix(".partial").rename(path)
    with np.load(path) as saved:
        return saved["ids"].tolist(), saved["logprobs"]


def mean_kl(model: str, logits: Callable[[list[int]], np.ndarray]) -> float:
    """KL(float32 model || the model that gives `logits`), in nats a token."""
    pairs = zip(*reference(model), strict=True)
    return float(np.mean([divergence(expected, logits(ids)) for ids, expected in pairs]))


def divergence(logprobs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return (np.exp(logprobs) * (logprobs - log_softmax(logits))).sum(axis=1, dtype=np.float64)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare_quality(model: str, format: str) -> dict[str, float]:
    """The mean KL divergence and the bytes of weights, for jaxllm and for llama.cpp."""
    from benchmarks import llamacpp  # the rest of this file does without the peer
    from benchmarks.gguf_files import gguf_file

    path = gguf_file(model, FORMATS[format])
    peer = llamacpp.Model(path)
    context = llamacpp.Context(peer, usable_cores(), 1, PASSAGE_TOKENS)
    result = {"peer_kl": mean_kl(model, context.logits), "peer_bytes": path.stat().st_size}
    context.close()
    peer.close()
    with load(model, format) as llm:
        return result | {"kl": mean_kl(model, llm.logits), "bytes": weight_bytes(llm)}
