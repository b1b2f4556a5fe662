"""Sequences that are longer than the KV pool, against transformers."""

import numpy as np
import pytest

import jaxllm
from tests import tiny
from tests.oracle import reference_greedy, reference_logits

SLIDING, FULL = "sliding_attention", "full_attention"
MISTRAL = tiny.LLAMA | {"model_type": "mistral", "sliding_window": 19}
MIXED = tiny.LLAMA | {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 19,
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, FULL] * 2,
}
SMALL = {"dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 144}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (MIXED, {"mesh": "2x1", "stage_layers": (2, 4)}),
        (MISTRAL, {"kernels": "xla"}),
        slow(MIXED, {}),
        slow(MIXED, {"mesh": "3x2", "kernels": "xla"}),
        slow(MIXED, {"kernels": "pallas"}),
        slow(MISTRAL, {"mesh": "2x2"}),
    ],
)
def test_a_sequence_longer_than_the_pool(tmp_path, config, options):
    folder = tiny.write_model(tmp_path, config, tokenizer=False)
    prompts = [tiny.random_ids(count, seed=count) for count in (150, 10, 40)]
    with jaxllm.LLM(folder, **SMALL, **options) as llm:
        llm._runner._buckets = llm._runner._buckets[-1:]
        np.testing.assert_allclose(llm.logits(prompts[0]), reference_logits(folder, prompts[0]), atol=1e-3, rtol=0)
        answers = llm.generate(prompts, max_tokens=12, temperature=0, ignore_eos=True)
        prompts.append([*prompts[0], 5])
        llm.generate(prompts[0], max_tokens=1)
        answers.append(llm.generate(prompts[3], max_tokens=12, temperature=0, ignore_eos=True))
    assert [answer.token_ids for answer in answers] == [reference_greedy(folder, p, 12) for p in prompts]
    assert answers[3].usage.cached_tokens == 144


@pytest.mark.parametrize("config", [MIXED, slow(MISTRAL)])
def test_a_draft_model_and_a_session(tmp_path, config):
    folder, ids = tiny.write_model(tmp_path, config, tokenizer=False), tiny.random_ids(70)
    with jaxllm.LLM(folder, draft_model=str(folder), **SMALL) as llm:
        for runner in (llm._runner, llm._runner._draft.runner):
            runner._buckets = runner._buckets[-1:]
        answer = llm.generate(ids, max_tokens=20, temperature=0, ignore_eos=True)
        with llm.session() as session:
            first = [session.forward(part, range(3)) for part in (ids[:50], ids[50:])]
            hidden = session.forward(np.concatenate(first), range(3, config["num_hidden_layers"]))
        np.testing.assert_allclose(hidden, llm.forward(ids, all_layers=True)[-1], atol=1e-3)
        np.testing.assert_allclose(llm.head(hidden), reference_logits(folder, ids), atol=1e-3)
    assert answer.token_ids == reference_greedy(folder, ids, 20) and answer.usage.accepted_tokens
