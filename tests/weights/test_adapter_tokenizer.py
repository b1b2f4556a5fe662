"""An adapter that was saved with a tokenizer, against what transformers makes of that folder."""

import json
import shutil

import pytest

import jaxllm
from jaxllm.base.options import Options
from jaxllm.runner.opening import open_model, open_tokenizer
from jaxllm.text.prompting import chat_prompt
from tests import tiny
from tests.weights.adapters import train
from tests.weights.file_server import COMMIT, REPO

transformers = pytest.importorskip("transformers")

MESSAGES = [{"role": "user", "content": "Hello world"}]
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"


def theirs(folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False, **options)


def ours(model, **options):
    tokenizer = open_tokenizer(open_model(Options(model, **options)))
    return tokenizer.encode(chat_prompt(tokenizer, MESSAGES).text, False)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("base"), tiny.LLAMA, num_hidden_layers=1, vocab_size=340)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    return folder


@pytest.fixture
def adapter(base, tmp_path):
    """It has a token, an end token and a template of its own."""
    train(base, folder := tmp_path / "adapter", target_modules=["q_proj"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>", chat_template=TEMPLATE)
    tokenizer.add_tokens(["Hello world"])
    tokenizer.save_pretrained(folder)
    assert theirs(folder) != theirs(base, chat_template=TEMPLATE) != theirs(base)
    return folder


def test_chat_uses_the_adapters_tokenizer(base, adapter, server):
    server.folders[COMMIT] = adapter
    assert ours(base, adapter=REPO) == theirs(adapter)
    with jaxllm.LLM(base, adapter=adapter, max_step_tokens=16, kv_cache_tokens=96) as llm:
        reply = llm.chat(MESSAGES, max_tokens=4, logit_bias={0: 100})  # the adapter's end token
    assert (reply.prompt_token_ids, reply.finish_reason) == (theirs(adapter), "stop")


def test_a_template_in_the_adapters_config_wins_over_the_models_file(base, adapter):
    expected, path = theirs(adapter), adapter / "tokenizer_config.json"
    (adapter / "chat_template.jinja").unlink()
    assert ours(base, adapter=adapter) == theirs(adapter, chat_template=tiny.TEMPLATE)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": TEMPLATE}))
    assert ours(base, adapter=adapter) == expected


def test_what_the_adapter_lacks_is_the_models(base, adapter, tmp_path):
    (adapter / "tokenizer.json").unlink()
    both = shutil.copytree(adapter, tmp_path / "both")
    shutil.copy(base / "tokenizer.json", both)
    assert ours(base, adapter=adapter) == theirs(both)
    (adapter / "tokenizer_config.json").unlink()
    assert ours(base, adapter=adapter) == theirs(base, chat_template=TEMPLATE)
    (adapter / "chat_template.jinja").unlink()
    assert ours(base, adapter=adapter) == theirs(base)


def test_the_options_win_over_the_adapter(base, adapter):
    assert ours(base, adapter=adapter, tokenizer=base) == theirs(base)
    assert ours(base, adapter=adapter, chat_template=tiny.TEMPLATE) == theirs(adapter, chat_template=tiny.TEMPLATE)
