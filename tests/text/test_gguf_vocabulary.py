"""Tokenizers from GGUF metadata, against ids recorded from llama.cpp and against the tokenizers that they came from."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxllm import InvalidArgument
from jaxllm.engine.intake import Intake
from jaxllm.text import harmony
from jaxllm.text.gguf_vocabulary import end_tokens, tokenizer_files
from jaxllm.text.gguf_words import WORDS
from jaxllm.text.prompting import chat_prompt
from jaxllm.text.stream import TextStream
from jaxllm.text.tokenizer import load_tokenizer
from tests.engine.test_constraints import CHOICES, answers
from tests.text import templates

RECORDED = json.loads((Path(__file__).parent / "recorded" / "gguf_ids.json").read_text())
TEXTS, CASES = RECORDED["texts"], RECORDED["cases"]
USER = [{"role": "user", "content": "Hello"}]


def keyed(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def case(name, **changes):
    """A change to None removes the key."""
    metadata = RECORDED["vocabularies"][CASES[name]["vocabulary"]] | CASES[name]["metadata"] | keyed(**changes)
    return {key: value for key, value in metadata.items() if value is not None}


def extended(metadata, added):
    """With more tokens, given with their types."""
    more = keyed(tokens=[*added], token_type=[*added.values()], scores=[-1000.0] * len(added))
    return metadata | {key: metadata[key] + values for key, values in more.items() if key in metadata}


@pytest.fixture
def build(tmp_path_factory):
    def build(metadata):
        folder, files = tmp_path_factory.mktemp("gguf"), tokenizer_files(metadata, "model.gguf")
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        return load_tokenizer(lambda name: folder / name if name in files else None)

    return build


@pytest.mark.parametrize("name", [*WORDS, *sorted(CASES.keys() - WORDS.keys())])
def test_ids_and_end_tokens_are_llama_cpps(build, name):
    tokenizer = build(case(name))
    assert [tokenizer.encode(text) for text in TEXTS] == CASES[name]["ids"]
    assert sorted(end_tokens(case(name))) == CASES[name]["ends"]


@pytest.mark.parametrize("name", ["qwen2", "Llama 2", "Gemma"])
def test_decoding_and_streaming_give_the_text_back(build, name):
    tokenizer = build(case(name))
    for text in TEXTS[:-1]:
        ids, stream = tokenizer.encode(text), TextStream(tokenizer, [], [])
        assert tokenizer.decode(ids, skip_special_tokens=True) == text
        assert "".join(map(stream.push, ids)) + stream.finish() == text
    assert tokenizer.decode(tokenizer.encode("<|end|><tool><|im_end|>"), skip_special_tokens=True) == "<tool>"


@pytest.mark.parametrize("name", ["qwen2", "Llama 2"])
def test_a_grammar_is_followed_to_the_byte(build, name, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.intake.MAX_GRAMMAR_SECONDS", float("inf"))
    model = SimpleNamespace(vocab_size=1000, num_hidden_layers=2, eos_token_ids=end_tokens(case(name)))
    intake = Intake(model, build(case(name)), 2000)
    assert [answers(intake, n=1, choices=[choice])[0].text for choice in CHOICES] == CHOICES


def test_templates_have_the_special_tokens_and_one_bos(build):
    chat = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer = build(case("Llama 2") | {"tokenizer.chat_template": chat, "tokenizer.chat_template.tool_use": "tools"})
    assert tokenizer.encode(chat_prompt(tokenizer, USER).text, False) == [*tokenizer.encode("Hello"), 2]
    assert tokenizer.template.source(with_tools=True) == "tools"
    assert not build(case("Llama 2")).template


def test_harmonys_end_of_a_message_does_not_end_the_turn(build):
    metadata = extended(case("gpt-4o"), {token: 4 for token in harmony.TOKENS if token != harmony.END})
    tokenizer = build(metadata | {"tokenizer.chat_template": templates.HARMONY})
    ends = {tokenizer.decode([id]) for id in end_tokens(metadata)}
    assert harmony.speaks_harmony(tokenizer) and {harmony.RETURN, harmony.CALL} <= ends and harmony.END not in ends


def test_htmls_tag_is_text(build):
    metadata = case("Gemma")
    metadata = extended(
        metadata | keyed(tokens=["<unk>", "<bos>", "<eos>", *metadata["tokenizer.ggml.tokens"][3:]]), {"</s>": 4}
    )
    tokenizer = build(metadata)
    (tag,) = tokenizer.encode("</s>", False)
    assert tag not in end_tokens(metadata) and tokenizer.decode([tag], skip_special_tokens=True) == "</s>"


def test_a_comma_for_bos_stays_a_comma(build):
    comma = case("qwen2")["tokenizer.ggml.tokens"].index(",")
    tokenizer = build(case("qwen2", bos_token_id=comma, padding_token_id=comma))
    assert tokenizer.bos_token_id is None and comma not in tokenizer.special_ids


@pytest.mark.parametrize("name", ["qwen2", "Llama 2"])
def test_fillers_spell_nothing_and_move_no_id(build, name):
    size = len(case(name)["tokenizer.ggml.tokens"])
    tokenizer = build(extended(case(name), {f"[PAD{size}]": 5, "": 1, "<late>": 3, f"[PAD{size + 3}]": 4}))
    assert [tokenizer.token_bytes(size + i) for i in range(4)] == [b"", b"", b"<late>", b""]
    assert tokenizer.encode("<late>", False) == [size + 2]
    assert tokenizer.difference(build(case(name))) is None


def test_lost_scores_are_recovered_from_the_order(build):
    tokenizer = build(case("Llama 2", scores=[-1000.0] * 1000))
    assert [tokenizer.encode(text) for text in TEXTS] == CASES["Llama 2"]["ids"]


def test_the_original_can_draft_for_its_gguf(build, load, layouts, texts):
    """The converter writes Gemma's runs of spaces with real ones."""
    original, saved = load("gemma"), json.loads(layouts["gemma"]["tokenizer.json"])
    types = dict.fromkeys(saved["model"]["vocab"], 1)
    types |= {token["content"].replace("▁", " "): 3 if token["special"] else 4 for token in saved["added_tokens"]}
    metadata = keyed(model="llama", tokens=[*types], token_type=[*types.values()], add_space_prefix=False)
    tokenizer = build(metadata)
    assert original.difference(tokenizer) is None and tokenizer.difference(original) is None
    for text in texts:
        assert "  " in text or tokenizer.encode(text) == original.encode(text), text
    assert "its token" in original.difference(build(case("Gemma")))


@pytest.mark.parametrize("metadata", [{}, keyed(model="none"), keyed(model="no_vocab")])
def test_a_file_may_have_no_tokenizer(metadata):
    assert tokenizer_files(metadata, "model.gguf") == {} and end_tokens(metadata) == []


def test_a_damaged_vocabulary_keeps_its_eos():
    assert end_tokens(case("qwen2", tokens=["a", "a"])) == [2]
    assert end_tokens(case("qwen2", eos_token_id="2")) == []


def test_a_file_with_no_pre_tokenizer_gets_a_warning(caplog):
    tokenizer_files(case("no pre"), "model.gguf")
    assert "model.gguf does not say how to cut text" in caplog.text


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        (case("qwen2", model="rwkv"), "tokenizer model 'rwkv' is not implemented"),
        (case("qwen2", pre="kimi-k2"), "pre-tokenizer 'kimi-k2' is not implemented"),
        (case("qwen2", model=7), "model must be of type str, found 7"),
        (case("qwen2", tokens=None), "tokens is missing"),
        (case("qwen2", tokens=[]), "tokens is empty"),
        (case("qwen2", tokens=["a", 3]), "tokens must hold values of type str, found 3"),
        (case("qwen2", token_type=[1, 1]), "token_type has 2 values for"),
        (case("qwen2", merges=None), "merges is missing"),
        (case("qwen2", merges=["a"]), "merge 'a' needs a token"),
        (case("qwen2", merges=["q q"]), "merge 'q q' needs a token"),
        (case("qwen2", eos_token_id="2"), "eos_token_id must be of type int"),
        (case("qwen2", add_bos_token=True, bos_token_id=10**6), "bos_token_id names no token"),
        (case("Llama 2", scores=[0.0]), "scores has 1 values for"),
        (case("Llama 2", add_space_prefix="no"), "add_space_prefix must be of type bool"),
        (case("Llama 2") | {"tokenizer.chat_template": ["a"]}, "chat_template must be of type str"),
        (extended(case("Llama 2"), {"<s>": 3}), "token '<s>' has several ids"),
        (extended(case("Llama 2"), {"\udcff": 1}), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_names_the_file_and_the_way_out(metadata, problem):
    with pytest.raises(InvalidArgument, match=f"^model.gguf: .*{re.escape(problem)}.*--tokenizer$"):
        tokenizer_files(metadata, "model.gguf")
