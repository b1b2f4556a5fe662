"""Several adapters on one model, in the same steps: python examples/adapters.py [MODEL] [NAME=FOLDER ...]"""

import sys

import numpy as np

import jaxllm

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
with jaxllm.LLM(model, quantize="int8", adapters=sys.argv[2:], max_adapter_rank=16) as llm:
    # An adapter may also be arrays. These two are random, so they only disturb the model.
    rng, config = np.random.default_rng(0), llm.config
    for name, strength in ("gentle", 0.03), ("rough", 0.3):
        arrays = {}
        for layer in range(config.num_hidden_layers):
            module = f"model.layers.{layer}.mlp.down_proj"
            arrays[f"{module}.lora_A.weight"] = rng.normal(0, 0.1, (4, config.intermediate_size))
            arrays[f"{module}.lora_B.weight"] = rng.normal(0, strength, (config.hidden_size, 4))
        llm.add_adapter(name, arrays)

    names = [None, *llm.adapters]
    samplings = [jaxllm.Sampling(adapter=name, temperature=0, max_tokens=16) for name in names]
    answers = llm.generate(["The capital of France is"] * len(names), sampling=samplings)
    for name, answer in zip(names, answers, strict=True):
        print(f"{name or 'no adapter'}: {answer.text!r}")
