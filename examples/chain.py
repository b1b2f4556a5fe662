"""One model on servers that each hold half of it, through the loss of one: python examples/chain.py [MODEL]

The servers start here, on free ports. On other hosts, run the same command with --host and --api-key.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from huggingface_hub import hf_hub_download

import jaxllm

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [
    "--dtype=float32",
    "--max-context=128",
    "--kv-cache-tokens=512",
    "--max-step-tokens=4",
    "--port=0",
    "--no-http",
]

config = Path(MODEL, "config.json") if Path(MODEL).is_dir() else Path(hf_hub_download(MODEL, "config.json"))
depth = json.loads(config.read_text())["num_hidden_layers"]


def start(layers):
    command = [sys.executable, "-m", "jaxllm", "serve", MODEL, "--layers", layers, *FLAGS]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.kill)
    return server


def address_of(server):
    for line in server.stderr:
        if match := re.search(r"ready: gRPC on (\S+)", line):
            return match[1]
    sys.exit(f"a server did not start: {line}")


with ExitStack() as stack:
    started = [start(layers) for layers in (f"0:{depth // 2}", f"{depth // 2}:{depth}", f"{depth // 2}:{depth}")]
    servers = {address_of(server): server for server in started}

    chain = stack.enter_context(jaxllm.Chain([*servers]))
    print(before := chain.route())

    chunks = []
    for chunk in chain.stream("The capital of France is", max_tokens=24, temperature=0, ignore_eos=True, route=before):
        print(chunk.text, end="", flush=True)
        chunks.append(chunk)
        if len(chunks) == 8:
            victim = servers[before[-1][0]]
            victim.kill()
            victim.wait()
            print(" [the last server is killed]", end="")

    print()
    print(after := chain.route())
