"""Teach a model to answer in numbers, by reinforcement: python examples/reinforce.py [MODEL]

The engine samples with an adapter, `jax.grad` gives the adapter a policy gradient, and its new arrays go straight back
into the engine. Needs `pip install 'jaxllm[examples]'`.
"""

import sys

import jax
import numpy as np
import optax

import jaxllm

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The weather today is", "My favourite thing about it is", "Once upon a time", "She opened the door and"]
STEPS, SAMPLES, TOKENS = 20, 8, 8


def reward(text):
    """The share of its characters that are digits."""
    return sum(character.isdigit() for character in text) / max(len(text), 1)


with jaxllm.LLM(MODEL) as llm:
    apply, params = llm.differentiable(frozen=True)
    adapter, optimizer = llm.new_adapter(rank=8, targets=["v_proj", "down_proj"]), optax.adam(4e-3)
    with jax.set_mesh(apply.mesh):  # where train() leaves it, so that it compiles once
        state = optimizer.init(adapter)
    prompts = [llm.tokenize(prompt) for prompt in PROMPTS]

    def loss(adapter, params, ids, weights):
        logits = apply(params, ids[:, :-1], adapter=adapter)
        return (optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]) * weights[:, 1:]).mean()

    @jax.jit
    def train(adapter, state, params, ids, weights):  # params is an argument, or jit would copy them into the program
        updates, state = optimizer.update(jax.grad(loss)(adapter, params, ids, weights), state)
        return optax.apply_updates(adapter, updates), state

    for step in range(STEPS):
        llm.add_adapter("policy", adapter)
        seed = step * len(prompts) * SAMPLES  # each answer takes the next one
        groups = llm.generate(prompts, n=SAMPLES, adapter="policy", max_tokens=TOKENS, seed=seed, progress=False)
        rewards = np.array([[reward(answer.text) for answer in group] for group in groups])
        print(f"step {step:2}: reward {rewards.mean():.3f}  {PROMPTS[0] + groups[0][0].text!r}", flush=True)

        # Each answer's tokens are weighted by how much better it was than the others to its prompt.
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)
        ids = np.zeros((rewards.size, max(map(len, prompts)) + TOKENS), np.int32)  # one shape, so one compilation
        weights = np.zeros(ids.shape, np.float32)
        for row, answer in enumerate(answer for group in groups for answer in group):
            tokens = answer.prompt_token_ids + answer.token_ids
            ids[row, : len(tokens)] = tokens
            weights[row, len(answer.prompt_token_ids) : len(tokens)] = advantages.flat[row]
        adapter, state = train(adapter, state, params, ids, weights)
