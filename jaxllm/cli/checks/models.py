"""Compares a whole tiny model with what the XLA twins make of it in float32, on the CPU."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from jaxllm.api.llm import LLM
from jaxllm.cli.checks.kernels import verdict
from jaxllm.cli.checks.parts import Child, Task
from jaxllm.cli.checks.tiny import write_tiny
from jaxllm.engine.outputs import Completion
from jaxllm.engine.sampling import Sampling
from jaxllm.kernels.pallas.kernels import gave_way

# Of a token's logits, relative to their size. For quantized weights, a CPU also rounds the activations to bytes.
TOLERANCES = {"float32": 1e-4, "auto": 5e-2, "quantized": 1e-1}
_LIMITS: dict[str, Any] = {"max_context": 2048, "kv_cache_tokens": 4096, "max_running": 4, "speculate": False}
_TOP = 5


def compare(model: str, prompt_tokens: int = 190, **options: Any) -> dict[str, Any]:
    """The logits of a prompt, and then three streams that decode together, of which one goes on alone."""
    cpu, rng = _cpu(), np.random.default_rng(0)
    common: dict[str, Any] = {"ignore_eos": True, "logprobs": _TOP}
    greedy = Sampling(max_tokens=20, temperature=0, **common)
    drawn = Sampling(max_tokens=20, temperature=1, top_k=_TOP, top_p=0.9, seed=0, **common)
    samplings = [Sampling(max_tokens=60, temperature=0, **common), greedy, drawn]
    with tempfile.TemporaryDirectory() as folder:
        write_tiny(Path(folder), model)
        with LLM(folder, prefix_cache=False, **{"mesh": "1x1"} | _LIMITS | options) as llm:
            prompts = [rng.integers(llm.config.vocab_size, size=size).tolist() for size in (prompt_tokens, 37, 5)]
            logits, answers = llm.logits(prompts[0]), llm.generate(prompts, sampling=samplings, progress=False)
            kernels, mixture = llm._runner.description.kernels, llm.config.mixture
        if gave_way:  # the tokens would be right, but from a twin
            return {"status": "failed", "detail": f"a fused kernel failed its check: {', '.join(sorted(gave_way))}"}
        texts = [answer.prompt_token_ids + answer.token_ids for answer in answers]
        arguments = {"folder": folder, "quantize": options.get("quantize"), "texts": texts}
        if (row := cpu.run(Task("reference", f"{__name__}:reference", arguments))).status != "ok":
            return {"status": "failed", "detail": f"the CPU's reference failed: {row.detail}"}
        with np.load(Path(folder, "reference.npz")) as saved:
            expected = list(saved.values())
    first = expected[0][:prompt_tokens]
    prefill = np.linalg.norm(logits - first, axis=1) / np.linalg.norm(first, axis=1)
    decode = np.concatenate(list(map(_decode_errors, answers, expected, (1, 1, _TOP))))
    # Where two experts all but tie, rounding picks the other, and that token's logits differ with no fault anywhere.
    errors = [float(np.quantile(each, 0.75 if mixture else 1)) for each in (prefill, decode)]
    tolerance = TOLERANCES["quantized" if options.get("quantize") else options.get("dtype", "auto")]
    return {"kernels": kernels, "prefill": errors[0], "decode": errors[1]} | verdict(float(np.max(errors)), tolerance)


def reference(folder: str, quantize: str | None, texts: list[list[int]]) -> dict[str, Any]:
    """It is quantized alike, so that only the arithmetic differs."""
    with LLM(folder, mesh="1x1", dtype="float32", kernels="xla", quantize=quantize, **_LIMITS) as llm:
        size = -(-max(map(len, texts)) // 256) * 256  # full steps, so one program
        padded = [text + [0] * (size - len(text)) for text in texts]
        np.savez(Path(folder, "reference.npz"), *map(llm.logits, padded))
    return {}


def _decode_errors(answer: Completion, logits: np.ndarray, among: int) -> list[float]:
    """At each step: of the likeliest tokens' log-probabilities, or by how far the token is from the best `among`."""
    errors, steps = [], log_softmax(logits[len(answer.prompt_token_ids) - 1 :], axis=1)
    for token, top, expected in zip(answer.token_ids, answer.top_logprobs or (), steps, strict=False):
        off = np.sqrt(np.mean(np.square(np.array([*top.values()]) - expected[[*top]])))
        short = (np.sort(expected)[-among] - expected[token]) / 2  # either of the two may be off
        errors.append(np.maximum(off, short) / expected.std())
    return errors


@functools.cache
def _cpu() -> Child:
    """It ends with this process, whose end closes its input."""
    return Child({"JAX_PLATFORMS": "cpu"})
