"""Drives an engine on a paper runner by hand."""

import numpy as np

from jaxllm import Sampling
from jaxllm.engine.outputs import join_chunks
from jaxllm.engine.passes import Forward
from jaxllm.engine.step import Output
from tests.engine.paper_runner import VOCAB, paper_engine


def submit(engine, request):
    request.results = []
    request.sink = request.results.append
    engine.submit([request])
    return request


def ask(engine, prompt, **options):
    return submit(engine, engine.intake.generation(prompt, Sampling(**{"seed": 0, "ignore_eos": True} | options)))


def forward(engine, ids, pinned=None):
    return submit(engine, Forward(np.array(ids), range(2), Output.HIDDEN, pinned))


def drain(engine, turns=20000):
    for _ in range(turns):
        if not engine.turn():
            return
    raise AssertionError("the engine never came to rest")


def outcome(request):
    done = join_chunks(request.results)
    return done.token_ids, done.finish_reason, done.logprobs, done.prompt_logprobs


def random_job(rng, stems, context):
    prompt = (rng.choice(stems)[: rng.randrange(context)] + rng.choices(range(VOCAB), k=rng.randint(1, 9)))[:context]
    extras = [{"frequency_penalty": 0.5}, {"repetition_penalty": 1.2}, {"echo": True, "logprobs": 0}, {}, {}, {}]
    options = {"max_tokens": rng.choice([0, 1, 5, 40, None]), "seed": rng.randrange(3), "priority": rng.randrange(3)}
    return prompt, options | rng.choice(extras) | {"ignore_eos": rng.random() < 0.5}


def alone(prompt, max_context, **options):
    engine = paper_engine(max_context=max_context, max_step_tokens=128, stages=2, prefix_cache=False)
    request = ask(engine, prompt, **options)
    drain(engine)
    return outcome(request)
