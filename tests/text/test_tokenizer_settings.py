"""The switches of tokenizer_config.json, against transformers."""

import json

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.text.tokenizer_files import UNIMPLEMENTED

SWITCHES = (
    *("add_prefix_space", "legacy", "split_special_tokens", "clean_up_tokenization_spaces", "add_eos_token"),
    *("use_default_system_prompt", "do_lower_case", "fix_mistral_regex"),
)


@pytest.mark.parametrize("name", ["sentencepiece", "llama 2", "mistral", "opt", "qwen"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_each_switch_matches_transformers(load, oracle, texts, tmp_path, name, saved_again):
    load(name)
    files = {"tokenizer.json": oracle().backend_tokenizer.to_str()} if saved_again else {}
    arguments = type(oracle()).__init__.__code__
    named = arguments.co_varnames[1 : arguments.co_argcount]
    assert {key for key in named if not key.endswith("_token")} <= {*SWITCHES, "vocab", "merges", "errors"}
    for key in SWITCHES:
        for value in (True, False):
            ours, theirs = load(name, files, {key: value}), oracle()
            expected = theirs(texts[:40])["input_ids"]
            assert [ours.encode(text) for text in texts[:40]] == expected, (key, value)
            assert [ours.decode(ids) for ids in expected] == [theirs.decode(ids) for ids in expected], (key, value)


@pytest.mark.parametrize("key", UNIMPLEMENTED)
def test_what_is_not_implemented_is_refused(load, key):
    assert load("bytes", config={key: False}).encode("a") == load("bytes").encode("a")
    with pytest.raises(InvalidArgument, match=rf"tokenizer_config\.json: {key}"):
        load("bytes", config={key: True})


def test_a_mistral_tokenizer_that_is_still_to_be_mended_is_refused(load, layouts, oracle):
    large = json.loads(layouts["bytes"]["tokenizer.json"])
    vocab = large["model"]["vocab"]
    vocab |= {f"word{i}": i for i in range(len(vocab), 100_001)}
    files = {"tokenizer.json": large, "config.json": {"model_type": "mistral"}}
    with pytest.raises(InvalidArgument, match="fix_mistral_regex"):
        load("bytes", files, {"fix_mistral_regex": True})
    theirs = oracle()
    ours = load("bytes", files | {"tokenizer.json": theirs.backend_tokenizer.to_str()}, {"fix_mistral_regex": True})
    assert ours.encode("it's 2024") == theirs.encode("it's 2024")


@pytest.mark.parametrize(("name", "key"), [("unigram", "clean_up_tokenization_spaces"), ("llama 2", "add_eos_token")])
def test_what_is_overridden_is_logged(load, caplog, name, key):
    load(name, config={key: False})
    load(name, config={key: True})
    assert len(caplog.messages) == 1 and key in caplog.text
