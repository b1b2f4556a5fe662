"""What adapters cost, as a share of the rate of a model with no room for any: python -m benchmarks.adapters

Each adapter changes every linear layer of every block. The rate is of decoding, after all prompts are read.
"""

import argparse
import sys
import time
from functools import partial

import numpy as np

import jaxllm
from benchmarks.models import FORMATS, MODELS, load
from benchmarks.pairs import Ratio, in_turn
from jaxllm.weights.factors import adaptable_shapes


def random_adapter(llm: jaxllm.LLM, rank: int, seed: int) -> dict[str, np.ndarray]:
    rng, arrays = np.random.default_rng(seed), {}
    for name, (rows, columns) in adaptable_shapes(llm._runner.network.model).items():
        for factor, shape in ("A", (rank, columns)), ("B", (rows, rank)):
            arrays[name.replace(".weight", f".lora_{factor}.weight")] = 0.01 * rng.standard_normal(shape, np.float32)
    return arrays


def rate(llm: jaxllm.LLM, names: list[str | None], prompt_tokens: int, tokens: int) -> float:
    """Of decoding, or with one token to generate, of reading the prompts."""
    prompts = np.random.default_rng().integers(100, 10000, (len(names), prompt_tokens)).tolist()
    samplings = [jaxllm.Sampling(adapter=name, max_tokens=tokens, temperature=0, ignore_eos=True) for name in names]
    time.sleep(0.05)  # for the other side's threads to stop spinning
    timings = [answer.timing for answer in llm.generate(prompts, sampling=samplings)]
    begun, ended = max(timing.first_token for timing in timings), max(timing.total for timing in timings)
    return len(names) * (tokens - 1) / (ended - begun) if tokens > 1 else len(names) * prompt_tokens / ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="360m")
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    opened = partial(load, arguments.model, arguments.format, kv_cache_tokens=4096)
    with opened() as base, opened(max_adapter_rank=arguments.rank) as adapted:
        names, seconds = [f"a{number}" for number in range(8)], []
        for llm in (base, adapted):
            llm._runner.compile_all()
        for seed, name in enumerate(names):
            arrays, start = random_adapter(adapted, arguments.rank, seed), time.perf_counter()
            adapted.add_adapter(name, arrays)
            added = time.perf_counter()
            adapted.generate([5], adapter=name, max_tokens=1)
            seconds.append((added - start, time.perf_counter() - added))
        print("Adding one takes {:.2f} s, and its first token {:.2f} s".format(*np.median(seconds, axis=0)))
        cases = {
            "16 streams on 8 adapters": (names * 2, 8, arguments.tokens),
            "16 streams on 1 adapter": (names[:1] * 16, 8, arguments.tokens),
            "1 stream on an adapter": (names[:1], 8, arguments.tokens),
            "1 stream on none": ([None], 8, arguments.tokens),
            "A prompt of 512 tokens on an adapter": (names[:1], 512, 1),
        }
        for title, (own, *sizes) in cases.items():
            sides = {
                "adapted": partial(rate, adapted, own, *sizes),
                "base": partial(rate, base, [None] * len(own), *sizes),
            }
            ratio = Ratio.of(*in_turn(sides, arguments.rounds).values())
            print(f"{title}: {ratio} of {ratio.second:.1f} tokens/s")


if __name__ == "__main__":
    main()
