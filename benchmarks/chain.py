"""A chain of two servers on loopback, as a share of one server's rate: python -m benchmarks.chain

All three servers stay loaded, and may each use every core. Each round times both sides, one after the other.
"""

import argparse
import random
import sys
import time
from contextlib import ExitStack
from functools import partial

import jaxllm
from benchmarks.models import FORMATS, MODELS, model_folder
from benchmarks.pairs import alternate, rate
from benchmarks.server import Server
from jaxllm.base.jsonfile import read_json

FLAGS = "--max-context=512", "--kv-cache-tokens=4096", "--max-step-tokens=64", "--no-speculate", "--no-http"
GREEDY = {"temperature": 0, "ignore_eos": True}


def prompt() -> list[int]:
    """No cache has seen it."""
    return random.choices(range(3, 200), k=16)


def one_stream(model: jaxllm.Client | jaxllm.Chain, tokens: int) -> float:
    """From the first token to the last."""
    time.sleep(0.05)  # for the other side's threads to stop spinning
    chunks = model.stream(prompt(), max_tokens=tokens + 1, **GREEDY)
    next(chunks)
    start = time.perf_counter()
    return sum(len(chunk.token_ids) for chunk in chunks) / (time.perf_counter() - start)


def many_streams(model: jaxllm.Client | jaxllm.Chain, streams: int, tokens: int) -> float:
    prompts = [prompt() for _ in range(streams)]
    return rate(lambda: model.generate(prompts, max_tokens=tokens, progress=False, **GREEDY), streams * tokens)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="360m")
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--streams", type=int, default=16, help="for a second comparison; 0 leaves it out")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    folder = model_folder(arguments.model)
    depth = read_json(folder / "config.json")["num_hidden_layers"]
    flags = [*FLAGS, *([] if arguments.format == "bfloat16" else [f"--quantize={arguments.format}"])]
    with ExitStack() as stack:
        ranges = f"0:{depth}", f"0:{depth // 2}", f"{depth // 2}:{depth}"
        whole, *parts = (stack.enter_context(Server(folder, *flags, f"--layers={own}")).ready() for own in ranges)
        chain = stack.enter_context(jaxllm.Chain([part.address for part in parts]))
        client = stack.enter_context(jaxllm.Client(whole.address))
        measures = {"one stream": partial(one_stream, tokens=arguments.tokens)}
        if streams := arguments.streams:
            measures[f"{streams} streams"] = partial(many_streams, streams=streams, tokens=arguments.tokens)
        for title, measure in measures.items():
            sides = partial(measure, chain), partial(measure, client)
            alternate(*sides, 1)
            ratio = alternate(*sides, arguments.rounds)
            print(f"{title}: {ratio} of one server, {ratio.first:.1f} and {ratio.second:.1f} tokens/s")


if __name__ == "__main__":
    main()
