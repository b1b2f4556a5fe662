"""Each format of the KV cache: its error, the tokens that fit, and int8's speed beside the default's."""

import argparse
from contextlib import ExitStack
from functools import partial

import numpy as np

import jaxllm
from benchmarks.models import MODELS, load, model_folder
from benchmarks.pairs import alternate, rate
from benchmarks.quality import PASSAGE_TOKENS, mean_kl

OUTPUT, PROMPT = 32, 512


def tokens_in_a_gigabyte(llm: jaxllm.LLM) -> int:
    pool = llm._runner.network.cache(llm._runner.limits.pages)
    return 10**9 * llm._runner.limits.kv_tokens // (pool.size * pool.dtype.itemsize)


def quality(model: str) -> None:
    """With float32 weights the cache is the only source of error."""
    print("| Weights | KV cache | KL | Tokens in 1 GB |\n|---|---|---|---|")
    exact, small = partial(jaxllm.LLM, model_folder(model), dtype="float32"), partial(load, model, "int8")
    rows = [("float32", exact, "bfloat16"), ("float32", exact, "int8"), ("int8", small, None), ("int8", small, "int8")]
    for weights, open_model, kv_dtype in rows:
        with open_model(kv_dtype=kv_dtype, kv_cache_tokens=2 * PASSAGE_TOKENS) as llm:
            held, kl = llm._runner.description.kv_dtype, mean_kl(model, llm.logits)
            print(f"| {weights} | {held} | {kl:.5f} | {tokens_in_a_gigabyte(llm):,} |", flush=True)


def speed(model: str, context: int, pairs: int) -> None:
    """With int8 weights. Each side reads the context once, and then finds it in its prefix cache."""
    rng = np.random.default_rng(0)

    def decode(llm: jaxllm.LLM) -> None:
        llm.generate(known, max_tokens=OUTPUT, temperature=0, ignore_eos=True)

    def prefill(llm: jaxllm.LLM) -> None:
        llm.generate(rng.integers(3, llm.config.vocab_size, PROMPT).tolist(), max_tokens=1)

    with ExitStack() as stack:
        sides = [
            stack.enter_context(load(model, "int8", kv_dtype=kv_dtype, kv_cache_tokens=context + 2 * PROMPT))
            for kv_dtype in ("int8", None)
        ]
        known = rng.integers(3, sides[0].config.vocab_size, context + 1).tolist()
        works = (
            (f"Decode, {context:,} tokens of context", decode, OUTPUT),
            (f"Prefill, {PROMPT} tokens", prefill, PROMPT),
        )
        for title, work, tokens in works:
            for llm in sides:
                work(llm)
                work(llm)
            ratio = alternate(*(rate(partial(work, llm), tokens) for llm in sides), pairs)
            print(f"{title}: int8 is at {ratio} of the default, {ratio.first:.1f} and {ratio.second:.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135m")
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--pairs", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.only != "speed":
        quality(arguments.model)
    if arguments.only != "quality":
        speed(arguments.model, arguments.context, arguments.pairs)


if __name__ == "__main__":
    main()
