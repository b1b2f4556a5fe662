"""Divide a model by your own rules, and see where its parameters go: python examples/partition_rules.py [MODEL]"""

import sys

import numpy as np

import jaxllm

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLES = {"the defaults": None, "attention whole, the MLP split": {"heads": None, "kv_heads": None}}

logits = []
for title, rules in TABLES.items():
    with jaxllm.LLM(MODEL, mesh="1x2", partition_rules=rules, dtype="float32") as llm:
        print(title)
        for path, spec in llm.partition_specs.items():
            print(f"  {path:24}{spec}")
        logits.append(llm.logits(llm.tokenize("The capital of France is")))

print(f"the logits differ by at most {np.abs(logits[0] - logits[1]).max():.1e}")
