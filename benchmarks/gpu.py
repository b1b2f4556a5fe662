"""Check the fused kernels, then time a Llama-3-8B with random weights beside transformers. Needs no network."""

import argparse
import importlib.util
import math
import multiprocessing
import statistics
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxllm
from benchmarks.random_model import random_model
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size
from jaxllm.cli.measure import Workload, measure
from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.pallas.check import TOLERANCES, AttentionCase, GroupedCase, LinearCase
from jaxllm.models.config import ModelConfig

FULL = Workload(prompt_tokens=2048, output_tokens=128, concurrency=16)
SMALL = Workload(prompt_tokens=4, output_tokens=4, concurrency=1, repeats=1)


def kernel_cases(small: bool) -> Iterator[LinearCase | AttentionCase]:
    if small:
        yield from (LinearCase(FORMATS["int8"], "bfloat16", 16), AttentionCase(4, 2, 16, "bfloat16", 64, cudnn=True))
        return
    for dtype in TOLERANCES:
        yield from (
            LinearCase(FORMATS[format], dtype, tokens) for format in (dtype, "int8", "int4") for tokens in (16, 64)
        )
        yield from (GroupedCase(FORMATS[format], dtype, tokens) for format in (dtype, "mxfp4") for tokens in (16, 64))
        yield from (AttentionCase(32, 8, 128, dtype, tokens) for tokens in (16, 64, 272))
        yield AttentionCase(64, 8, 64, dtype, 16, cap=2.0, sinks=True)
        yield from (AttentionCase(32, 8, 128, dtype, tokens, kv_format="int8") for tokens in (16, 272))
    yield AttentionCase(32, 8, 128, "bfloat16", 2048, cudnn=True)


def check_kernel(case: LinearCase | AttentionCase) -> bool:
    try:
        error = case.error(jax.local_devices()[0].platform)
        passed, detail = error <= TOLERANCES[case.dtype], f"error {error:.1e}"
    except Exception as failure:  # the other checks, and the timings, are still worth having
        passed, detail = False, f"{failure!r:.300}"
    print(f"{'ok' if passed else 'FAILED':7}{case}: {detail}", flush=True)
    return passed


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after a run that warms up."""
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats + 1)[1:])


def matmul_rate(size: int) -> float:
    """Operations a second of a square matmul, in the type that activations have here."""
    x = jax.random.normal(jax.random.key(0), (size, size), "float32" if jax.default_backend() == "cpu" else "bfloat16")
    product, calls = jax.jit(jnp.inner), 20  # random values, as a card multiplies zeros at a higher clock
    return calls * 2 * size**3 / seconds(lambda: jax.block_until_ready([product(x, x) for _ in range(calls)]), 5)


def prefill_operations(config: ModelConfig, tokens: int) -> int:
    """For each token of a Llama's prompt: the layers' matrices, and causal attention."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return config.num_hidden_layers * 2 * (weights + queries * tokens)


def time_transformers(folder: Path, work: Workload) -> tuple[str, float, float]:
    """Its device, and its tokens a second in decode and in prefill."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, local_files_only=True).to(device)

    def timed(prompt_tokens: int, new_tokens: int) -> float:
        ids = torch.randint(model.config.vocab_size, (1, prompt_tokens), device=device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return seconds(lambda: model.generate(ids, max_new_tokens=new_tokens, **options).tolist(), work.repeats)

    return device, work.output_tokens / timed(1, work.output_tokens), work.prompt_tokens / timed(work.prompt_tokens, 1)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model and two checks, which a CPU can run")
    parser.add_argument("--quantize", nargs="*", choices=["int8", "int4"], default=["int8"], help="by default int8")
    parser.add_argument("--folder", type=Path, help="for the model's 16 GB; by default in jaxllm's cache")
    args = parser.parse_args(arguments)
    work = SMALL if args.small else FULL
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        # Each has a process to itself: JAX takes most of a card's memory as it starts, and keeps it.
        if not args.small and pool.submit(_platform).result() != "gpu":
            parser.error("JAX sees no GPU; install jaxllm[cuda12], or pass --small")
        folder = random_model("tiny" if args.small else "8b", args.folder)
        installed = all(map(importlib.util.find_spec, ("torch", "transformers")))
        peer = pool.submit(time_transformers, folder, work).result() if installed else None

    print(f"JAX {jax.__version__} on {jax.local_devices()[0].device_kind}")
    passed = [check_kernel(case) for case in kernel_cases(args.small)]
    peak = matmul_rate(256 if args.small else 8192)
    print(f"Measured matmul rate: {peak / 1e12:.3g} TFLOP/s")
    if peer:
        print("transformers on {}, bfloat16: decode {:,.1f} tokens/s, prefill {:,.0f} tokens/s".format(*peer))
    else:
        print("transformers is left out, as it is not installed")
    plain = math.nan
    for quantize in (None, *args.quantize):
        options = Options(
            folder,
            mesh="1x1",
            quantize=quantize,
            prefix_cache=False,
            speculate=False,
            max_step_tokens=work.prompt_tokens,
        )
        with jaxllm.LLM(**vars(options)) as llm:
            result, operations = measure(llm, options, work), prefill_operations(llm.config, work.prompt_tokens)
        decode, prefill = result["decode_tokens_per_second"], result["prefill_tokens_per_second"]
        plain = plain if quantize else decode
        print(f"jaxllm, {quantize or 'bfloat16'}, {result['kernels']} kernels")
        print(
            f"  decode  {decode:9,.1f} tokens/s: {result['decode_share_of_bandwidth']:.0%} of the measured bandwidth, "
            f"{format_size(result['memory_bytes_per_second'])}/s"
            + (f"; {decode / peer[1]:.2f}x transformers" if peer else "")
            + (f"; {decode / plain:.2f}x bfloat16" if quantize else "")
        )
        print(
            f"  prefill {prefill:9,.1f} tokens/s: {prefill * operations / peak:.0%} of the measured matmul rate"
            + (f"; {prefill / peer[2]:.2f}x transformers" if peer else "")
        )
        print(f"  load    {result['load']['output_tokens_per_second']:9,.1f} tokens/s, {work.concurrency} at a time")
    return 0 if all(passed) else 1


def _platform() -> str:
    return jax.default_backend()


if __name__ == "__main__":
    raise SystemExit(main())
