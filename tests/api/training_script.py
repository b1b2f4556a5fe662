"""A step of training in each of several processes: python -m tests.api.training_script MODEL MESH REPLICAS."""

import sys

import jax
import numpy as np
import optax

import jaxllm
from tests.api.script import join_launch
from tests.tiny import random_ids

IDS = np.array([random_ids(9, seed) for seed in (1, 2)])


def train(model, **options):
    """The losses that the engine gives before a step, with its new weights, and with its adapter too."""
    with jaxllm.LLM(model, dtype="float32", max_step_tokens=16, kv_cache_tokens=64, **options) as llm:
        (apply, params), adapter = llm.differentiable(), llm.new_adapter(2, ["k_proj", "down_proj"])

        def loss(params, adapter):
            logits = apply(params, IDS[:, :-1], adapter)
            return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:, 1:]).mean()

        def served(adapter=None):
            return [-float(np.mean(score.logprobs)) for score in llm.score(IDS.tolist(), adapter=adapter)]

        def descended(arrays, grads, rate):
            return jax.tree.map(lambda array, grad: array - rate * grad, arrays, grads)

        @jax.jit
        def step(params, adapter):
            grads = jax.grad(loss, (0, 1))(params, adapter)
            return descended(params, grads[0], 0.01), descended(adapter, grads[1], 0.5)

        before, (params, adapter) = served(), step(params, adapter)
        llm.load_weights(params)
        llm.add_adapter("new", adapter)
        return [before, served(), served("new")]


if __name__ == "__main__":
    join_launch()
    losses = train(sys.argv[1], mesh=sys.argv[2], replicas=int(sys.argv[3]))
    if jax.process_index() == 0:
        print(losses)
