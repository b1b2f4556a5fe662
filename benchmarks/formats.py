"""The size, the error and the decoding speed of each format, and how GGUF files run here and in llama.cpp."""

import argparse
from pathlib import Path

import numpy as np

import jaxllm
from benchmarks import llamacpp, quality
from benchmarks.gguf_files import gguf_file
from benchmarks.models import CALIBRATED, FORMATS, MODELS, RANDOM, stored, weight_bytes
from benchmarks.speed import WORKS, compare_work
from jaxllm.base.host import usable_cores

KINDS = ("Q8_0", "Q4_0", "Q4_K_S", "Q4_K_M")
PEERS = FORMATS | {CALIBRATED: "Q4_K_S"} | {kind: kind for kind in KINDS}
COLUMNS = (
    "Format",
    "MB",
    "KL",
    "Tokens/s",
    "Peer",
    "Its MB",
    "Ratio of speeds",
    "Its KL",
    "KL between",
    "Same ids",
)


def row(model: str, format: str, pairs: int) -> list[object]:
    file = gguf_file(model, PEERS[format])
    peer = llamacpp.Model(file)
    path = file if format in KINDS else stored(model, format)
    with jaxllm.LLM(path, speculate=False, prefix_cache=False, kv_cache_tokens=4096) as llm:
        ratio, _ = compare_work(llm, peer, WORKS["decode"], pairs)
        passages, expected = quality.reference(model)
        ours = [llm.logits(ids) for ids in passages]
        cells = [format, f"{weight_bytes(llm) / 1e6:,.0f}", _kl(expected, ours), f"{ratio.first:.1f}"]
        cells += [PEERS[format], f"{Path(file).stat().st_size / 1e6:,.0f}", ratio]
        if format in KINDS:
            context = llamacpp.Context(peer, usable_cores(), 1, quality.PASSAGE_TOKENS)
            theirs = [context.logits(ids) for ids in passages]
            context.close()
            same = all(llm.tokenize(text) == peer.tokenize(text) for text in quality.texts())
            cells += [_kl(expected, theirs), _kl(map(quality.log_softmax, theirs), ours), "yes" if same else "no"]
    peer.close()
    return cells


def _kl(logprobs: object, logits: list[np.ndarray]) -> str:
    return f"{np.mean(list(map(quality.divergence, logprobs, logits))):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=[model for model in MODELS if model not in RANDOM], default="1.7b")
    parser.add_argument("--formats", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--pairs", type=int, default=7)
    arguments = parser.parse_args()
    quality.reference(arguments.model)
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|")
    for format in arguments.formats:
        print("| " + " | ".join(map(str, row(arguments.model, format, arguments.pairs))) + " |", flush=True)


if __name__ == "__main__":
    main()
