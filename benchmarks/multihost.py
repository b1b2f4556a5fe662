"""Two processes against one, with a core for each: python -m benchmarks.multihost [PART]...

decode   one stream and 16, through shared memory, beside the ceiling and the planner's prediction
tcp      the same through sockets, with each process in a network namespace (needs root)
delay    the same with 1 ms of delay each way, on the mesh that the planner chooses (needs root)
prompt   one prompt of 2,048 tokens, beside the ceiling
crowd    four processes on the two cores, with native links and with Gloo
replicas two replicas behind a leader beside two servers: 32 streams, and the cached tokens of conversations
memory   the peak of each process
wire     the bytes that each --sync-dtype sends (needs root)
quality  and what it costs
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jaxllm
from benchmarks.models import MODELS, checkpoint, model_folder
from benchmarks.network import Host, namespaces
from benchmarks.pairs import Ratio, in_turn, rate
from benchmarks.processes import Ask, processes
from benchmarks.random_model import random_model
from benchmarks.replicas import replicas
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.mesh.net.survey import Link
from jaxllm.planning.capacity import Device, place
from jaxllm.planning.speed import WITHIN_HOST, Cluster, Pace, decode_rate
from jaxllm.runner.opening import open_model

PARTS = ("decode", "tcp", "delay", "prompt", "crowd", "replicas", "memory", "wire", "quality")
NEED_ROOT = {"tcp", "delay", "wire"}
TOKENS = {1: 48, 16: 24}  # for each of so many streams
PROMPT_TOKENS = 2048
SYNC_DTYPES = ("float32", "bfloat16", "int8")
SPLITS = {"1x2": {"mesh": "1x2"}, "2x1": {"mesh": "2x1"}}
SLICED = {"1x2 with sliced experts": {"mesh": "1x2", "partition_rules": {"expert_mlp": "tensor"}}}
GLOO = {"1x2 with Gloo": {"mesh": "1x2", "links": "xla"}}


def decoding(ask: Ask, name: str, streams: int, copies: int = 1, **who: int):
    """A measurement of tokens a second. A first run compiles."""
    ask("generate", name, streams, 1, 2, **who)
    return rate(partial(ask, "generate", name, streams, 1, TOKENS[streams], **who), copies * streams * TOKENS[streams])


def decode(model: Path, rounds: int, splits: dict[str, dict], hosts: Sequence[Host] = ()) -> None:
    """The cores share their way to memory, as hosts do not. So the ceiling is two copies of the model, side by side."""
    with processes(2, hosts) as ask:
        link = Link(*ask("link")[0]) if hosts else WITHIN_HOST
        meshes = {name: ask("load", name, model, options)[0] for name, options in splits.items()}
        ask("load", "1x1", model, {"mesh": "1x1"})
        rates = {}
        for streams in TOKENS:
            sides = {"one": decoding(ask, "1x1", streams, first=1), "ceiling": decoding(ask, "1x1", streams, copies=2)}
            rates[streams] = in_turn(sides | {name: decoding(ask, name, streams) for name in splits}, rounds)
    alone, shared = (
        pace_of(model, {streams: statistics.median(rates[streams][side]) / copies for streams in TOKENS})
        for side, copies in (("one", 1), ("ceiling", 2))
    )
    print(f"  a core alone reads {alone.read / 1e9:.1f} GB/s, and reaches {alone.multiply / 5e8:.0f} GFLOPS")
    print(f"  the link has {link}\n" * bool(hosts), end="")
    for streams, found in rates.items():
        ceiling = Ratio.of(found["ceiling"], found["one"])
        print(f"  {streams} at once: one process {ceiling.second:.1f} tokens/s, ceiling {ceiling}")
        for name, mesh in meshes.items():
            gain, share = (Ratio.of(found[name], found[side]) for side in ("one", "ceiling"))
            line = f"    {name if name.startswith(mesh) else f'{name}, {mesh}'}: {gain}, {share} of the ceiling"
            if name not in GLOO | SLICED:  # a pipeline with one stream has one core busy at a time
                pace = alone if (mesh, streams) == ("2x1", 1) else shared
                line += f"; predicted {predict(model, mesh, streams, pace, link) / gain.second:.2f}x"
            print(line)


def predict(model: Path, mesh: str, streams: int, pace: Pace, link: Link = WITHIN_HOST) -> float:
    opened, shape = open_model(Options(model)), parse_mesh(mesh)
    devices = [Device(2**40, host) for host in range(shape.size)]
    placement = place(opened.config, opened.options, devices, shape)
    return decode_rate(opened.config, opened.options, Cluster(devices, pace, lambda *_: link), placement, streams)


def pace_of(model: Path, rates: dict[int, float]) -> Pace:
    """That with which the planner's model gives one process these tokens a second, by the number of streams."""
    (_, one), (many, all_of_them) = rates.items()
    weights = many / predict(model, "1x1", many, Pace(float("inf"), 1))
    return Pace(one / predict(model, "1x1", 1, Pace(1, 1)), weights / (many / all_of_them - 1 / one))


def prompt(model: Path, rounds: int) -> None:
    """The default stages leave room for the head, which a prompt hardly uses. So equal ones are timed too."""
    half = open_model(Options(model)).config.num_hidden_layers // 2
    splits = SPLITS | {"2x1 with equal stages": {"mesh": "2x1", "stage_layers": [half, half]}}
    with processes(2) as ask:
        for name, options in ({"1x1": {"mesh": "1x1"}} | splits).items():
            ask("load", name, model, options)
            ask("generate", name, 1, 256, 1)

        def reading(name: str, copies: int = 1, **who: int):
            return rate(partial(ask, "generate", name, 1, PROMPT_TOKENS, 1, **who), copies * PROMPT_TOKENS)

        sides = {"one": reading("1x1", first=1), "ceiling": reading("1x1", copies=2)}
        found = in_turn(sides | {name: reading(name) for name in splits}, rounds)
    print(f"  one process: {statistics.median(found['one']):.1f} tokens/s")
    for name in ("ceiling", *splits):
        print(f"  {name}: {Ratio.of(found[name], found['one'])}")


def crowd(model: Path, rounds: int) -> None:
    with processes(4) as ask:
        for mesh in ("1x4", "2x2", "4x1"):
            for links in ("native", "xla"):
                ask("load", links, model, {"mesh": mesh, "links": links})
            for streams in TOKENS:
                found = in_turn({links: decoding(ask, links, streams) for links in ("native", "xla")}, rounds)
                print(f"  {mesh}, {streams} at once: native links over Gloo, {Ratio.of(*found.values())}")


def memory(model: Path) -> None:
    """Above the peak of the same process with a tiny model."""
    for mesh in ("1x1", *SPLITS):
        with processes(2) as ask:
            peaks = []
            for folder in (random_model("tiny"), model):
                ask("load", mesh, folder, {"mesh": mesh, "kv_cache_tokens": 512})
                ask("generate", mesh, 16, 1, 2)
                peaks.append(ask("peak"))
        print(f"  {mesh}: {max(after - before for before, after in zip(*peaks, strict=True)) / 1e6:.0f} MB")


def wire(model: Path) -> None:
    with namespaces(2) as hosts, processes(2, hosts) as ask:
        for dtype in SYNC_DTYPES:
            ask("load", dtype, model, {"mesh": "1x2", "sync_dtype": dtype})
            sizes = []
            for streams, tokens in TOKENS.items():
                before = ask("sent")[0]
                ask("generate", dtype, streams, 1, tokens)
                sizes.append(f"{(ask('sent')[0] - before) / streams / tokens / 1000:.1f} kB with {streams} at once")
            print(f"  1x2, {dtype}: a host sends for each token {', '.join(sizes)}, headers included")
            ask("close", dtype)


def quality() -> None:
    """Virtual devices round as hosts do."""
    import jax

    from benchmarks.quality import PASSAGE_TOKENS, mean_kl

    jax.config.update("jax_num_cpu_devices", 2)
    for mesh in ("2x1", "1x2"):
        for dtype in SYNC_DTYPES[1:]:
            options = {"mesh": mesh, "dtype": "float32", "sync_dtype": dtype, "kv_cache_tokens": PASSAGE_TOKENS}
            with jaxllm.LLM(model_folder("135m"), **options) as llm:
                print(f"{mesh}, {dtype}: KL from float32 on SmolLM2-135M is {mean_kl('135m', llm.logits):.5f} nats")


def run(part: str, model: Path, rounds: int) -> None:
    if part in ("tcp", "delay"):
        with namespaces(2, delay_ms=1 if part == "delay" else 0) as hosts:
            decode(model, rounds, SPLITS if part == "tcp" else {"the planner's choice": {}}, hosts)
    elif part == "decode":
        decode(model, rounds, SPLITS | (SLICED if open_model(Options(model)).config.mixture else GLOO))
    elif part in ("prompt", "crowd", "replicas"):
        {"prompt": prompt, "crowd": crowd, "replicas": replicas}[part](model, rounds)
    else:
        (memory if part == "memory" else wire)(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["360m", "1.7b"])
    parser.add_argument("--formats", nargs="+", choices=("int8", "int4"), default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments, start = parser.parse_args(), time.monotonic()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    sys.stdout.reconfigure(line_buffering=True)
    for part in arguments.parts:
        if part in NEED_ROOT and os.geteuid():
            print(f"Leaving out {part}, which needs root.")
        elif part == "quality":
            quality()
        else:
            for model, format in itertools.product(arguments.models, arguments.formats):
                print(f"{part}: {MODELS[model]} in {format}")
                run(part, checkpoint(model, format), arguments.rounds)
    print(f"That took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
