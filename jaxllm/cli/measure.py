"""The measurements of `jaxllm bench`. Every time is wall-clock, around a public call of LLM or Client."""

import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxllm.api.client import Client
from jaxllm.api.llm import LLM
from jaxllm.api.methods import Methods
from jaxllm.base.declare import check_fields, integer, option
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.mesh_shape import TENSOR, MeshShape
from jaxllm.base.options import Options, public_name
from jaxllm.base.progress import progress
from jaxllm.cli.checks.ceilings import read_rate
from jaxllm.planning.capacity import plan_model, shares
from jaxllm.weights.adapter import saved_tensors

PERCENTILES = (50, 90, 99)
_PROBE_BYTES = 1 << 30  # well beyond a processor's caches
_RUNTIME = ("mesh", "platform", "kernels", "quantize", "kv_dtype")
_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None = option(
        None, "Length of each prompt. By default 512, or what the context leaves.", integer(1), int
    )
    output_tokens: int = option(64, "Tokens that each request generates.", integer(2), int)
    concurrency: int = option(8, "Clients in the load test.", integer(1, 1024), int)
    requests: int | None = option(
        None, "Requests in the load test. By default, two for each client.", integer(1, 100_000), int
    )
    repeats: int = option(3, "Runs of the prefill and decode tests, of which the median counts.", integer(1, 1000), int)

    def __post_init__(self) -> None:
        check_fields(self)


def measure(llm: LLM, options: Options, work: Workload) -> dict[str, Any]:
    runner = llm._runner
    work = _fitted(work, runner.limits.max_context)
    for replica in llm._runners:
        replica.compile_all(heads=False)  # which shapes the load test meets depends on its timing
    with progress("Measuring"):
        rates, bandwidth = _rates(llm, work, llm.config.vocab_size), memory_bandwidth(llm, options.threads)
    converted_to = saved_tensors(runner.network.loader.tensors).source.quantize
    config, held = llm.config, replace(options, quantize=options.quantize or converted_to)
    read = shares(config, held, plan_model(config, MeshShape(1, 1)), runner.description.platform)[0].read
    return {
        "model": public_name(options.model),
        **{name: getattr(runner.description, name) for name in _RUNTIME},
        **rates,
        "weight_bytes_per_token": read,
        "memory_bytes_per_second": bandwidth,
        "decode_share_of_bandwidth": rates["decode_tokens_per_second"] * read / bandwidth,
    }


def measure_server(client: Client, work: Workload) -> dict[str, Any]:
    """As the server is set up, and so with its speculation. No prompt repeats, so its prefix cache does not help."""
    if (status := client._status()).state != "serving":
        raise Unavailable(f"the server is {status.state}; try again once it is serving")
    if not status.runtime.vocab_size:
        raise Unavailable(f"the server runs jaxllm {status.version}, which does not state its vocabulary; upgrade it")
    work = _fitted(work, status.runtime.max_context)
    with progress("Measuring"):
        rates = _rates(client, work, status.runtime.vocab_size)
    return {"model": status.model, **{name: getattr(status.runtime, name) or None for name in _RUNTIME}, **rates}


def _fitted(work: Workload, context: int) -> Workload:
    outputs = work.output_tokens
    length = work.prompt_tokens or max(min(512, context - outputs), 1)
    if length + outputs > context:
        raise InvalidArgument(
            f"prompt_tokens ({length}) and output_tokens ({outputs}) exceed max_context ({context}); lower them"
        )
    return replace(work, prompt_tokens=length, requests=work.requests or 2 * work.concurrency)


def _rates(model: Methods, work: Workload, vocab_size: int) -> dict[str, Any]:
    rng, length, outputs = np.random.default_rng(0), work.prompt_tokens or 0, work.output_tokens
    options: dict[str, Any] = {
        **_GREEDY,
        "cache_salt": secrets.token_hex(),
    }  # a server remembers the last run's prompts

    def seconds(prompt_tokens: int, max_tokens: int) -> float:
        """The median, after a run that warms up."""
        times = []
        for prompt in rng.integers(vocab_size, size=(work.repeats + 1, prompt_tokens)).tolist():
            start = time.perf_counter()
            model.generate(prompt, max_tokens=max_tokens, progress=False, **options)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return {
        "workload": vars(work),
        "prefill_tokens_per_second": length / seconds(length, 1),
        "decode_tokens_per_second": outputs / seconds(1, outputs),
        "load": _under_load(model, rng.integers(vocab_size, size=(work.requests or 0, length)), work, options),
    }


def memory_bandwidth(llm: LLM, threads: int | None) -> float:
    """Bytes per second that a plain reduction reads, on the cores or devices that work on one token at a time."""
    from jaxllm.mesh.devices import free_memory

    device, size = llm.mesh.local_devices[0], min(_PROBE_BYTES, free_memory(llm.mesh) // 2)
    return read_rate(device, size, threads) * (1 if device.platform == "cpu" else llm.mesh.shape[TENSOR])


def _under_load(model: Methods, prompts: np.ndarray, work: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """Each client sends its next request as soon as the last has ended."""

    def request(prompt: np.ndarray) -> np.ndarray:
        start, chunks = time.perf_counter(), model.stream(prompt.tolist(), max_tokens=work.output_tokens, **options)
        return np.array([time.perf_counter() - start for chunk in chunks for _ in chunk.token_ids])

    start = time.perf_counter()
    with ThreadPoolExecutor(work.concurrency) as pool:
        arrivals = np.stack(list(pool.map(request, prompts)))
    elapsed = time.perf_counter() - start
    times = {"first_token": arrivals[:, 0], "between_tokens": np.diff(arrivals), "request": arrivals[:, -1]}
    return {
        "output_tokens_per_second": arrivals.size / elapsed,
        "requests_per_second": len(arrivals) / elapsed,
        "seconds": {
            name: {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES}
            for name, values in times.items()
        },
    }
