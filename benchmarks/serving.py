"""What serving costs, and what the prefix cache saves.

    python -m benchmarks.serving [MODEL] [--quantize int8] [--rounds 5]

Each round measures both sides of a comparison, one after the other. The figures are medians over the rounds.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jaxllm
from benchmarks.pairs import alternate, rate
from benchmarks.server import Server

WORDS = ["river", "stone", "lamp", "market", "winter", "garden", "letter", "engine", "window", "copper", "forest"]


def conversation(client, rng, tokens):
    """Two turns, the first of which has at least `tokens` tokens."""
    first = [{"role": "user", "content": f"Note {rng.getrandbits(48)}:"}]
    while len(client.tokenize(first)) < tokens:
        first[0]["content"] += " " + " ".join(rng.choices(WORDS, k=4))
    return [*first, {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "Which word came first?"}]


def first_token(client, messages):
    start = time.perf_counter()
    chunks = client.stream(messages, max_tokens=2, temperature=0)
    first = next(chunks)
    seconds = time.perf_counter() - start
    return seconds, [first, *chunks][-1].usage


def compare_throughput(llm, client, arguments, rng):
    sampling = {"max_tokens": arguments.tokens, "temperature": 0, "ignore_eos": True}

    def prompts():
        return [rng.choices(range(3, 200), k=32) for _ in range(arguments.streams)]  # no cache has seen them

    def in_process():
        llm.generate(prompts(), **sampling)

    def streamed():
        with ThreadPoolExecutor(arguments.streams) as pool:
            list(pool.map(lambda prompt: list(client.stream(prompt, **sampling)), prompts()))

    in_process()  # compiles
    tokens = arguments.streams * arguments.tokens
    ratio = alternate(rate(streamed, tokens), rate(in_process, tokens), arguments.rounds)
    print(f"{arguments.streams} streams: gRPC {ratio.first:.0f} tok/s, in process {ratio.second:.0f} tok/s, {ratio}")


def compare_cache(client, arguments, rng):
    usages = []

    def uncached():
        return first_token(client, conversation(client, rng, arguments.history))[0]

    def cached():
        messages = conversation(client, rng, arguments.history)
        messages[1]["content"] = client.chat(messages[:1], max_tokens=8, temperature=0).text
        seconds, usage = first_token(client, messages)
        usages.append(usage)
        return seconds

    ratio = alternate(uncached, cached, arguments.rounds)
    print(
        f"second turn, {usages[-1].cached_tokens} of {usages[-1].prompt_tokens} tokens cached: first token in "
        f"{ratio.second * 1000:.0f} ms, uncached {ratio.first * 1000:.0f} ms, {ratio} sooner"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    for name, default in {"rounds": 5, "streams": 16, "tokens": 96, "history": 1016}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments, rng = parser.parse_args(), random.Random(0)
    options = {"kv_cache_tokens": 8192} | ({"quantize": arguments.quantize} if arguments.quantize else {})
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with Server(arguments.model, "--no-speculate", *flags) as server, jaxllm.Client(server.ready().address) as client:
        with jaxllm.LLM(arguments.model, speculate=False, **options) as llm:
            compare_throughput(llm, client, arguments, rng)
        compare_cache(client, arguments, rng)


if __name__ == "__main__":
    main()
