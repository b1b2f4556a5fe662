"""Trained models against transformers, in float32: python -m benchmarks.exactness [MODEL...]"""

import argparse
import gc

import numpy as np
import torch
import transformers

import jaxllm
from benchmarks.quality import passages

MODELS = (
    "EleutherAI/pythia-160m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
PROMPT_TOKENS, NEW_TOKENS = 256, 32


def compare(model: str, mesh: str) -> None:
    """One side at a time, since the largest needs 13 GB."""
    with jaxllm.LLM(model, mesh=mesh, dtype="float32", kv_cache_tokens=512) as llm:
        ids = passages(llm)[0][:PROMPT_TOKENS]
        logits = llm.logits(ids)
        tokens = llm.generate(ids, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True).token_ids
    gc.collect()
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = theirs(torch.tensor([ids + tokens[:-1]])).logits[0].numpy()
    same = (expected[len(ids) - 1 :].argmax(axis=1) == tokens).sum()
    error = np.abs(logits - expected[: len(ids)]).max()
    print(f"| {model} | {mesh} | {np.abs(expected).max():.0f} | {error:.1e} | {same} of {NEW_TOKENS} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--mesh", default="2x3")
    arguments = parser.parse_args()
    print("| Model | Mesh | Largest logit | Largest difference | Greedy tokens alike |\n|---|---|---|---|---|")
    for model in arguments.models:
        compare(model, arguments.mesh)
