"""The harness's model against its own transformers back end, on local tasks."""

import pytest

from tests import tiny
from tests.weights.adapters import train

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("torch")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from jaxllm import InvalidArgument  # noqa: E402
from jaxllm.harness import HarnessLM  # noqa: E402

LONG = "The quick brown fox jumps over the lazy dog, twice or more. " * 5
CHOICES = ["Paris", "the lazy dog", "世界"]


@pytest.fixture(scope="module")
def models(tiny_llama):
    ours = HarnessLM.create_from_arg_string(f"pretrained={tiny_llama},dtype=float32,max_length=80", {"batch_size": 1})
    with ours.llm:
        yield ours, HFLM(str(tiny_llama), dtype="float32", device="cpu", max_length=80)


def both(models, kind, arguments):
    return [getattr(model, kind)([Instance(kind, {}, one, 0) for one in arguments]) for model in models]


def test_likelihoods(models):
    greedy = models[0].llm.generate("Hello", max_tokens=1, temperature=0).text
    pairs = [(context, f" {choice}") for context in ("", "The capital is ", LONG, LONG[:90]) for choice in CHOICES]
    ours, theirs = both(models, "loglikelihood", [*pairs, ("Hello", greedy)])
    assert ours == [(pytest.approx(logprob, abs=1e-3), is_greedy) for logprob, is_greedy in theirs]
    ours, theirs = both(models, "loglikelihood_rolling", [(LONG,), ("a",), (LONG[:100],)])
    assert ours == pytest.approx(theirs, abs=1e-2)
    with pytest.raises(InvalidArgument, match="max_context is 80"):
        both(models[:1], "loglikelihood", [("a", LONG)])


def test_a_shared_context_comes_from_the_prefix_cache(models):
    model, before = models[0], models[0].llm._engine.load().cached_tokens
    for ending in ([5, 6], [7]):
        model._loglikelihood_tokens([(None, tiny.random_ids(70), ending)])
    assert model.llm._engine.load().cached_tokens - before == 64


def test_generation(models):
    settings = [
        {"until": ["e", "<|im_start|>"], "max_gen_toks": 30},
        {"until": "\n", "max_new_tokens": 9, "do_sample": False},
    ]
    ours, theirs = both(models, "generate_until", [(text, one) for text in ("Hello", LONG) for one in settings])
    assert ours == theirs and any(ours)


@pytest.mark.parametrize("chat", [False, True])
def test_a_task(models, chat):
    rows = [{"question": question, "label": i} for i, question in enumerate(["The capital is", "Over", LONG])]

    def dataset(**unused):
        import datasets

        return {"test": datasets.Dataset.from_list(rows)}

    task = {"task": "local", "custom_dataset": dataset, "test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_target": "label", "doc_to_choice": CHOICES, "num_fewshot": 0}
    manager = TaskManager(include_defaults=False)
    ours, theirs = (  # not simple_evaluate, which also surveys the machine and asks the hub about the model
        lm_eval.evaluate(model, manager.load([dict(task)]), apply_chat_template=chat, bootstrap_iters=0)
        for model in models
    )
    assert ours["results"] == theirs["results"]
    for mine, right in zip(ours["samples"]["local"], theirs["samples"]["local"], strict=True):
        assert mine["arguments"] == right["arguments"]
        assert [r[0] for r in mine["filtered_resps"]] == pytest.approx(
            [r[0] for r in right["filtered_resps"]], abs=1e-3
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_by_name(models, tiny_llama, tmp_path):
    train(tiny_llama, tmp_path, target_modules="all-linear")
    with pytest.raises(InvalidArgument, match="name one with adapter="):
        HarnessLM(tiny_llama, adapters={"a": tmp_path})
    ours = HarnessLM(tiny_llama, dtype="float32", max_length=80, adapters={"a": tmp_path}, adapter="a")
    pair = ours, HFLM(str(tiny_llama), peft=str(tmp_path), dtype="float32", device="cpu", max_length=80)
    with ours.llm:
        ((found, _),), ((expected, _),) = both(pair, "loglikelihood", [("The capital is", " Paris")])
        texts = both([*pair, models[0]], "generate_until", [("Hello", {"until": ["\n"], "max_gen_toks": 8})])
    assert found == pytest.approx(expected, abs=1e-3) and texts[0] == texts[1] != texts[2]
