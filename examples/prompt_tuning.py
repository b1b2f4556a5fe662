"""Train a soft prompt that makes a frozen model name capitals: python examples/prompt_tuning.py [MODEL]

Needs `pip install 'jaxllm[examples]'`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxllm

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "China": "Beijing", "Peru": "Lima"}
SOFT_TOKENS, STEPS = 6, 30

with jaxllm.LLM(MODEL) as llm:
    questions = [llm.tokenize(f" {country}:") for country in CAPITALS]
    answers = [llm.tokenize(f" {city}.", add_special_tokens=False) for city in CAPITALS.values()]
    ids = np.zeros((len(CAPITALS), max(map(len, questions)) + max(map(len, answers))), np.int32)
    is_answer = np.zeros(ids.shape, bool)
    for row, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        ids[row, : len(question + answer)] = question + answer  # padding goes last, where no real token sees it
        is_answer[row, len(question) : len(question + answer)] = True
    embeddings = llm.embed(ids[:, :-1])

    apply, params = llm.differentiable(frozen=True)
    optimizer = optax.adam(0.02)

    def loss_of(soft, params):
        inputs = jnp.concatenate([jnp.broadcast_to(soft, (len(ids), *soft.shape)), embeddings], axis=1)
        logits = apply(params, inputs)[:, SOFT_TOKENS - 1 :]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean(where=is_answer)

    @jax.jit
    def train(soft, state, params):  # params is an argument, or jit would copy the weights into the program
        loss, grad = jax.value_and_grad(loss_of)(soft, params)
        updates, state = optimizer.update(grad, state)
        return optax.apply_updates(soft, updates), state, loss

    def answer_for(country, soft):
        output = []
        with llm.session() as session:
            session.forward(soft)
            new = llm.tokenize(f" {country}:")
            for _ in range(2):
                new = [int(llm.head(session.forward(new)[-1]).argmax())]
                output += new
        return llm.detokenize(output)

    start = soft = llm.embed(llm.tokenize("Here is a list of words")[:SOFT_TOKENS])
    state = optimizer.init(soft)
    for step in range(STEPS + 1):
        soft, state, loss = train(soft, state, params)
        if step % 5 == 0:
            print(f"step {step:2}: loss {loss:.3f}", flush=True)

    for country in ("Japan", "Germany", "Russia"):  # none of them was in the training set
        print(f"{country}: {answer_for(country, start)!r} before, {answer_for(country, soft)!r} after")
