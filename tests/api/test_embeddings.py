"""Embeddings against transformers' final hidden states, from a script, a client and OpenAI's client."""

import json
import shutil

import numpy as np
import openai
import pytest

import jaxllm
from jaxllm import InvalidArgument
from jaxllm.cli.main import main
from jaxllm.models.pooling import POOLING_FILE, read_pooling
from tests import tiny
from tests.oracle import reference

PROMPTS = [tiny.random_ids(length, length) for length in (1, 17, 70, 100)]
POOLED = {
    "mean": lambda states: states.mean(axis=0),
    "weighted_mean": lambda states: np.average(states, axis=0, weights=np.arange(len(states)) + 1),
    "last": lambda states: states[-1],
}


def expected(model, prompts, pooling="mean", normalize=True):
    torch, decoder = pytest.importorskip("torch"), reference(model).get_decoder()
    vectors = np.stack([POOLED[pooling](decoder(torch.tensor([ids])).last_hidden_state[0].numpy()) for ids in prompts])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalize else vectors


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("pooling", POOLED)
@pytest.mark.parametrize("caller", ["llm", "client"])
def test_each_pooling(request, tiny_llama, caller, pooling):
    """The client's server has a mesh, and steps that are shorter than the prompts."""
    found = request.getfixturevalue(caller).embeddings(PROMPTS, pooling=pooling, normalize=False)
    assert found.dtype == np.float32
    close(found, expected(tiny_llama, PROMPTS, pooling, normalize=False))


def test_one_text_gives_one_vector_whatever_the_prefix_cache_holds(llm, tiny_llama):
    llm.generate(text := "The quick brown fox. " * 9, max_tokens=1)
    close(llm.embeddings(text), expected(tiny_llama, [llm.tokenize(text)])[0])


@pytest.mark.parametrize("config", [tiny.BLOOM, tiny.OPT | {"word_embed_proj_dim": 20}], ids=["bloom", "projected"])
def test_a_converted_model_pools_as_it_was_trained_to(tmp_path, config):
    (tiny.write_model(source := tmp_path / "source", config) / POOLING_FILE).parent.mkdir()
    (source / POOLING_FILE).write_text(json.dumps({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}))
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(source), str(tmp_path / "converted")])
    right = expected(source, PROMPTS[1:2], "last")
    shutil.rmtree(source)
    with jaxllm.LLM(tmp_path / "converted", dtype="float32") as llm:
        close(llm.embeddings(PROMPTS[1:2]), right)


def test_a_conversation_that_cannot_fit_is_refused_before_it_is_tokenized(llm):
    with pytest.raises(InvalidArgument, match="characters, at least"):
        llm.embeddings([[{"role": "user", "content": "a" * 10**6}]])


def test_a_pooling_that_we_lack_is_refused(tmp_path):
    (file := tmp_path / "config.json").write_text('{"pooling_mode_cls_token": true}')
    with pytest.raises(InvalidArgument, match="the pooling is 'cls_token'"):
        read_pooling(lambda name: file)


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
def test_openais_client(server, tiny_llama, encoding):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as api:
        reply = api.embeddings.create(model="tiny", input=PROMPTS, encoding_format=encoding)
        short = api.embeddings.create(model="tiny", input=PROMPTS[1], encoding_format=encoding, dimensions=8)
        for fields in {"input": ""}, {"input": "a" * 2000}, {"input": "a", "dimensions": 73}:
            with pytest.raises(openai.BadRequestError) as caught:
                api.embeddings.create(model="tiny", **fields)
            assert caught.value.param == list(fields)[-1]
    right = expected(tiny_llama, PROMPTS)
    close([one.embedding for one in reply.data], right)
    close(short.data[0].embedding, right[1, :8] / np.linalg.norm(right[1, :8]))
    assert reply.usage.prompt_tokens == sum(map(len, PROMPTS))
