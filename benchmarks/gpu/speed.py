"""Times jaxllm through `generate`. The rows of a part share one loaded model."""

import functools
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxllm
from benchmarks.gpu import costs, profiles
from benchmarks.gpu.shapes import SCALES, Work
from benchmarks.gpu.timing import median_seconds
from benchmarks.gpu.weights import random_llm
from jaxllm.base.host import host_memory
from jaxllm.base.sizes import format_size
from jaxllm.cli.checks.tiny import write_config
from jaxllm.engine.step import PAGE_SIZE
from jaxllm.models.hf_config import read_config

_SPARE_BYTES = 2 << 30  # for a step's scratch space
_PROFILED_STEPS = 8


def measure(scale: str, model: str, format: str, kernels: str, work: str, archive: str | None = None) -> dict[str, Any]:
    """With an `archive`, a short run's profile is added to that in place of the timing."""
    llm, wanted = _loaded(scale, model, format, kernels), SCALES[scale].works[work]
    if isinstance(llm, str):
        return {"status": "skipped", "detail": llm}
    began = time.perf_counter()
    _run(llm, replace(wanted, prompt=min(wanted.prompt, SCALES[scale].step), steps=min(wanted.steps, 3)))
    figures = {"kernels": llm._runner.description.kernels, "warm_up_seconds": time.perf_counter() - began}
    if archive:
        short = replace(wanted, steps=min(wanted.steps, _PROFILED_STEPS))
        return figures | profiles.record(lambda: _run(llm, short), Path(archive), f"{model}-{format}-{work}")
    seconds, cost = median_seconds(lambda: _run(llm, wanted)), costs.footprint(llm.config, _quantize(format))
    if wanted.steps:
        figures["bytes_per_second"] = wanted.steps * costs.step_bytes(cost, wanted) / seconds
    else:
        figures["operations_per_second"] = costs.prompt_operations(cost, wanted.prompt) / seconds
    return figures | {"tokens_per_second": wanted.streams * (wanted.steps or wanted.prompt) / seconds}


def _run(llm: jaxllm.LLM, work: Work) -> float:
    """The engine notes a token's time once it has reached the host, so the card has done the work by then."""
    prompts = np.random.default_rng(0).integers(llm.config.vocab_size, size=(work.streams, work.prompt)).tolist()
    answers = llm.generate(prompts, max_tokens=work.steps + 1, temperature=0, ignore_eos=True, progress=False)
    return max(one.timing.total - (one.timing.first_token if work.steps else 0) for one in answers)


@functools.lru_cache(1)
def _loaded(scale: str, model: str, format: str, kernels: str) -> jaxllm.LLM | str:
    """Or why it is not."""
    sizes, works = SCALES[scale], SCALES[scale].works.values()
    tokens = max(work.streams * (work.prompt + work.steps + 2 * PAGE_SIZE) for work in works)  # so none is preempted
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), sizes.shapes[model])
        config = read_config(lambda name: Path(folder, name) if name == "config.json" else None)
    cost = costs.footprint(config, _quantize(format))
    needed = cost.layers(0) + cost.ends(0) + tokens * cost.kv() * config.num_hidden_layers + _SPARE_BYTES
    if needed > (memory := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory()):
        return f"it needs {format_size(needed)}, and there are {format_size(memory)}"
    limits = {"max_context": sizes.long + sizes.steps + 1, "kv_cache_tokens": tokens, "max_step_tokens": sizes.step}
    return random_llm(sizes.shapes[model], quantize=_quantize(format), kernels=kernels, max_running=64, **limits)


def _quantize(format: str) -> str | None:
    return None if format == "bfloat16" else format
