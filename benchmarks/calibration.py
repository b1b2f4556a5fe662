"""Calibrated int4 beside plain int4 and llama.cpp's four-bit formats, and what converting takes."""

import argparse
import json
import shutil
import subprocess
import sys
import time

from benchmarks.models import CALIBRATED, MODELS, RANDOM, convert_command, load, weight_bytes
from benchmarks.quality import PASSAGE_TOKENS, mean_kl
from benchmarks.random_model import CACHE
from jaxllm.base.host import usable_cores

OURS = ("int4", CALIBRATED)
PEERS = ("Q4_0", "Q4_K_S", "Q4_K_M")
# A child's peak starts from its parent's, so a small process in between runs the command, and reports on it.
MEASURED = """import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)]))"""


def convert(model: str, format: str) -> list[str]:
    """From the start, into the folder where the other benchmarks look. Gives its seconds, and its peak in GB."""
    shutil.rmtree(CACHE / f"{model}-{format}", ignore_errors=True)
    command = convert_command(model, format)
    began = time.monotonic()
    busy, peak = json.loads(subprocess.check_output([sys.executable, "-c", MEASURED, *command]))
    return [f"{time.monotonic() - began:,.0f}", f"{busy:,.0f}", f"{peak / 1e9:.2f}"]


def ours(model: str, format: str) -> tuple[int, float, list[str]]:
    cost = convert(model, format)
    print(f"{model} {format}: {cost[0]} s, {cost[1]} s of processor time, {cost[2]} GB", file=sys.stderr)
    with load(model, format, kv_cache_tokens=2 * PASSAGE_TOKENS) as llm:
        return weight_bytes(llm), mean_kl(model, llm.logits), cost


def theirs(model: str, kind: str) -> tuple[int, float, list[str]]:
    from benchmarks import llamacpp  # the rest of this file does without the peer
    from benchmarks.gguf_files import gguf_file

    peer = llamacpp.Model(path := gguf_file(model, kind))
    context = llamacpp.Context(peer, usable_cores(), 1, PASSAGE_TOKENS)
    kl = mean_kl(model, context.logits)
    context.close()
    peer.close()
    return path.stat().st_size, kl, [""] * 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trained = [model for model in MODELS if model not in RANDOM]
    parser.add_argument("--models", nargs="+", choices=trained, default=["135m", "360m"])
    parser.add_argument("--formats", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    arguments = parser.parse_args()
    print("| Model | Format | MB | KL | Converting, s | Processor time, s | Peak, GB |\n" + "|---" * 7 + "|")
    for model in arguments.models:
        for format in arguments.formats:
            size, kl, cost = (ours if format in OURS else theirs)(model, format)
            print("| " + " | ".join([model, format, f"{size / 1e6:,.1f}", f"{kl:.4f}", *cost]) + " |", flush=True)


if __name__ == "__main__":
    main()
