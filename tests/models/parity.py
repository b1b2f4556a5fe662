"""Compares a model's logits and greedy tokens with those of transformers."""

import numpy as np

import jaxllm
from tests import tiny
from tests.oracle import reference_greedy, reference_logits


def check(model, prompts, new_tokens, **options):
    """One step size, so that a case compiles few shapes. Longer prompts are prefilled in chunks."""
    with jaxllm.LLM(model, dtype="float32", max_step_tokens=16, kv_cache_tokens=256, **options) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        np.testing.assert_allclose(llm.logits(prompts[0]), reference_logits(model, prompts[0]), atol=1e-3, rtol=0)
        completions = llm.generate(prompts, max_tokens=new_tokens, temperature=0, ignore_eos=True)
    assert [c.token_ids for c in completions] == [reference_greedy(model, p, new_tokens) for p in prompts]


PROMPTS = [tiny.random_ids(count, seed=count) for count in (45, 1, 18)]
