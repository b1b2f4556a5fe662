"""The examples that need no server or second host, on a tiny model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import jaxllm
from tests import tiny


@pytest.fixture
def run(tiny_llama, tmp_path, monkeypatch, capsys):
    def run(name, model=tiny_llama):
        script = Path(__file__).parents[1] / "examples" / name
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [str(script), str(model)])
        return runpy.run_path(str(script), run_name="__main__"), capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def same_model(tiny_llama):
    with jaxllm.LLM(tiny_llama) as llm:
        yield llm


def test_generate(run, same_model):
    names, output = run("generate.py")
    for completion in same_model.generate(names["PROMPTS"], max_tokens=16, temperature=0):
        assert repr(completion.text) in output


def test_chat(run):
    names, output = run("chat.py")
    assert output.startswith(names["answer"]) and names["chunk"].usage.cached_tokens > 0


def test_extract(run):
    names, output = run("extract.py")
    assert output.count("quantity=") == len(names["orders"]) == 2


def test_tool_loop(run, tmp_path):
    names, output = run("tool_loop.py", tiny.write_model(tmp_path / "model", tiny.LLAMA, max_position_embeddings=2048))
    assert output.startswith('count_stock({"product": "')
    assert [message["role"] for message in names["messages"][:3]] == ["user", "assistant", "tool"]


def test_logit_lens(run, same_model, tmp_path):
    names, output = run("logit_lens.py")
    word = same_model.detokenize(same_model.generate(names["ids"], max_tokens=1, temperature=0).token_ids)
    assert f"layer  3: {word!r}" in output
    assert (tmp_path / "logit_lens.png").read_bytes().startswith(b"\x89PNG")


def test_steering(run, same_model):
    names, output = run("steering.py")
    plain = same_model.generate(names["PROMPT"], max_tokens=20, temperature=0, ignore_eos=True).token_ids
    texts = [line.partition(": ")[2] for line in output.splitlines()]
    assert texts[0] == repr(same_model.detokenize(plain)) and len(set(texts)) == 3


def test_prompt_tuning(run):
    _, output = run("prompt_tuning.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < 0.75 * losses[0] and output.count(" after\n") == 3


def test_adapters(run):
    names, output = run("adapters.py")
    assert [line.partition(":")[0] for line in output.splitlines()] == ["no adapter", "gentle", "rough"]
    assert names["answers"][0].token_ids != names["answers"][2].token_ids
