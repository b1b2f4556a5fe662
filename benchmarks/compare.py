"""Compare jaxllm with llama.cpp and transformers on this machine's CPU, and print the tables as Markdown."""

import argparse
import os
from importlib.metadata import version
from pathlib import Path

from benchmarks import defaults
from benchmarks.chart import draw
from benchmarks.models import FORMATS, MODELS, RANDOM
from benchmarks.quality import compare_quality
from benchmarks.speed import WORKS, compare_speed
from jaxllm.base.host import usable_cores
from jaxllm.kernels.native.library import chosen_path

MB = 1e6


def speed(arguments: argparse.Namespace) -> None:
    ratios = {}
    _header("Model", "Format", "Work", "jaxllm, tokens/s", "llama.cpp, tokens/s", "Ratio", "llama.cpp's settings")
    for model in arguments.models:
        for format in arguments.formats:
            for work, ratio, settings in compare_speed(model, format, arguments.works, arguments.pairs):
                ratios[model, format, work] = ratio
                rates = f"{ratio.first:.1f}", f"{ratio.second:.1f}"
                _row(model, f"{format} : {FORMATS[format]}", WORKS[work].title, *rates, ratio, settings)
    if arguments.chart:
        draw(ratios, arguments.chart)


def quality(arguments: argparse.Namespace) -> None:
    _header("Model", "Format", "jaxllm, KL", "llama.cpp, KL", "jaxllm, MB", "llama.cpp, MB")
    for model in _pretrained(arguments):
        for format in (format for format in arguments.formats if format != "bfloat16"):
            found = compare_quality(model, format)
            sizes = (f"{found[name] / MB:.1f}" for name in ("bytes", "peer_bytes"))
            _row(model, f"{format} : {FORMATS[format]}", f"{found['kl']:.4f}", f"{found['peer_kl']:.4f}", *sizes)


def transformers(arguments: argparse.Namespace) -> None:
    _header("Model", "Figure", "jaxllm", "transformers", "Ratio of speeds")
    for model in _pretrained(arguments):
        ratio = defaults.compare_decode(model, arguments.pairs)
        _row(model, "Decode, one stream", f"{ratio.first:.1f} tokens/s", f"{ratio.second:.1f} tokens/s", ratio)
        ratio = defaults.compare_start(model, arguments.pairs)
        _row(model, "A script that prints one token", f"{1 / ratio.first:.1f} s", f"{1 / ratio.second:.1f} s", ratio)


def sampling(arguments: argparse.Namespace) -> None:
    _header("Model", "Greedy, tokens/s", "top_p=0.9, tokens/s", "Ratio")
    for model in _pretrained(arguments):
        ratio = defaults.compare_sampling(model, 3 * arguments.pairs)  # a small difference needs more pairs
        _row(model, f"{ratio.first:.1f}", f"{ratio.second:.1f}", ratio)


def memory(arguments: argparse.Namespace) -> None:
    _header("Model", "Format", "Weights, MB", "KV pool, MB", "Peak, MB")
    for model in arguments.models:
        for format in arguments.formats:
            found = defaults.peak_memory(model, format)
            sizes = found["weights"], found["pool"], found["peak"]
            _row(model, format, *(f"{size / MB:,.0f}" for size in sizes))


def _pretrained(arguments: argparse.Namespace) -> list[str]:
    return [model for model in arguments.models if model not in RANDOM]


def _header(*titles: str) -> None:
    print()
    _row(*titles)
    print("|---" * len(titles) + "|")


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def main() -> None:
    tables = {table.__name__: table for table in (speed, quality, transformers, sampling, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["135m", "360m"])
    for name, choices in {"tables": tables, "formats": FORMATS, "works": WORKS}.items():
        usual = [choice for choice in choices if choice != "document"]  # which takes minutes for each pair
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=usual)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--chart", type=Path, help="draw the speed table into this .svg or .png file")
    arguments = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "llama-cpp-python", "transformers", "torch"))
    print(f"{usable_cores()} threads, {chosen_path()} kernels; {packages}")
    for name in arguments.tables:
        tables[name](arguments)


if __name__ == "__main__":
    main()
