"""Two replicas, each split over two devices, on a mesh of your own: python examples/replicas.py [MODEL]"""

import os
import sys

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # virtual devices, where there is no accelerator

import jax

import jaxllm

PROMPTS = ["The capital of France is", "Water boils at", "def fibonacci(n):", "Once upon a time"]

mesh = jax.make_mesh((2, 2), ("data", "model"))
with jaxllm.LLM(*sys.argv[1:2], mesh=mesh) as llm:  # the same as mesh="1x2", replicas=2
    print(dict(llm.mesh.shape))
    for completion in llm.generate(PROMPTS, max_tokens=16, seed=0):  # each replica takes two
        print(repr(completion.text))
