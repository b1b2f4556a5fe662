import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece

from jaxllm.base.errors import InvalidArgument
from jaxllm.text.prompting import chat_prompt
from jaxllm.text.tokenizer import load_tokenizer
from jaxllm.text.turn_ends import turn_ends

LFS = "version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    "name",
    [
        *("sentencepiece", "sentencepiece legacy", "sentencepiece bare ends", "sentencepiece 4.2x"),
        *("sentencepiece 4.34", "sentencepiece mistral", "unigram", "llama 2", "llama 2 legacy", "mistral"),
        *("bytes", "bytes called llama", "bloom", "opt", "qwen", "mixtral", "phi3", "gemma"),
    ],
)
def test_matches_transformers(load, oracle, texts, name):
    ours, theirs = load(name), oracle()
    assert ours.eos_token_id == theirs.eos_token_id
    assert ours.max_token_chars == max(map(len, theirs.get_vocab()))
    for text in texts:
        for special in (True, False):
            ids = ours.encode(text, special)
            assert ids == theirs.encode(text, add_special_tokens=special), text
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special), text


@pytest.mark.parametrize("name", ["sentencepiece", "opt", "qwen"])
def test_reads_what_transformers_saves(load, oracle, texts, tmp_path, name):
    before, saved = load(name), tmp_path / "saved"
    oracle().save_pretrained(saved)
    after = load_tokenizer(lambda file: saved / file if (saved / file).exists() else None)
    assert [after.encode(text) for text in texts] == [before.encode(text) for text in texts]
    assert after.eos_token_id == before.eos_token_id


@pytest.mark.parametrize("name", ["sentencepiece", "unigram", "normalizing"])
def test_a_lone_model_file_matches_sentencepiece(load, texts, tmp_path, name):
    ours = load(name, {"tokenizer_config.json": None})
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert ours.eos_token_id == theirs.eos_id()
    for text in texts:
        if "s>" not in text:  # SentencePiece never reads a special token from text
            assert ours.encode(text) == theirs.encode(text, add_bos=True), text


def test_smollm2(texts):
    transformers = pytest.importorskip("transformers")
    names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    folder = Path(huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=names))
    ours = load_tokenizer(lambda name: folder / name if name in names else None)
    # AutoTokenizer 5 swaps in GPT-2's rules, and so loses the split at digits that this model was trained with.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for text in texts:
        messages = [{"role": "user", "content": text}]
        ids = ours.encode(chat_prompt(ours, messages).text, False)
        assert ids == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False), text
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("name", ["sentencepiece", "bytes"])
def test_token_bytes_spell_the_text(load, name):
    tokenizer = load(name)
    ids = tokenizer.encode(" Hello 😀\n", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)) == " Hello 😀\n".encode()
    assert tokenizer.decode([9999, *ids, 2**40]) == tokenizer.decode(ids)
    assert tokenizer.token_bytes(9999) == b""


def test_an_added_token_keeps_its_accents(load, layouts):
    size = len(layouts["opt"]["vocab.json"])
    assert load("opt", {"added_tokens.json": {"déjà": size}}).decode([size]) == "déjà"


def test_an_end_token_is_special_whatever_its_entry_says(load, layouts):
    size = len(layouts["opt"]["vocab.json"])
    tokenizer = load("qwen", config={"eos_token": "<tool>"})
    assert (tokenizer.eos_token_id, tokenizer.decode([size], skip_special_tokens=True)) == (size, "")


@pytest.mark.parametrize("end", ["<end_of_turn>", "<|end|>"])
def test_a_turn_ends_with_the_token_that_its_template_ends_it_with(load, end):
    for template, ends in [("{{ messages }}" + end, ["</s>", end]), ("{{ messages }}", ["</s>"])]:
        tokenizer = load("gemma", config={"additional_special_tokens": [end], "chat_template": template})
        assert [tokenizer.decode([token]) for token in turn_ends(tokenizer)] == ends


def test_the_first_llama_conversions(load):
    config = {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""}
    tokenizer = load("sentencepiece", {"tokenizer_config.json": config, "special_tokens_map.json": {}})
    assert (tokenizer.encode("Hello")[0], tokenizer.eos_token_id) == (1, 2)


@pytest.mark.parametrize("name", ["llama 2", "opt"])
def test_files_saved_on_windows(load, layouts, texts, name):
    plain = load(name)
    files = {file: json.dumps(data) if isinstance(data, dict) else data for file, data in layouts[name].items()}
    windows = load(name, {file: text.replace("\n", "\r\n").encode("utf-8-sig") for file, text in files.items()})
    assert [windows.encode(text) for text in texts] == [plain.encode(text) for text in texts]


def test_threads_share_a_tokenizer(load, texts):
    tokenizer = load("bytes")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts * 4)) == texts * 4


def test_no_tokenizer():
    assert load_tokenizer(lambda name: None) is None
    with pytest.raises(InvalidArgument, match="needs a tokenizer"):
        load_tokenizer(lambda name: None, "{{ messages }}")


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("bytes", {"tokenizer.json": '{"model": '}, r"tokenizer\.json is not a tokenizer"),
        ("bytes", {"tokenizer.json": LFS}, r"tokenizer\.json is a Git LFS pointer"),
        ("bytes", {"tokenizer_config.json": {"eos_token": 2}}, r"tokenizer_config\.json: eos_token must be"),
        ("bytes", {"tokenizer_config.json": {"added_tokens_decoder": {"x": "y"}}}, "must be a token id"),
        ("bytes", {"tokenizer_config.json": {"eos_token": "\ud800"}}, "eos_token: content must be valid Unicode"),
        ("sentencepiece", {"tokenizer.model": LFS}, r"tokenizer\.model is a Git LFS pointer"),
        ("sentencepiece", {"tokenizer.model": b""}, r"tokenizer\.model .*cut short"),
        ("sentencepiece", {"tokenizer.model": "IQ== 0\nIg== 1\n"}, r"tokenizer\.model is not a tokenizer"),
        ("sentencepiece", {"added_tokens.json": {"<pad>": 5000}}, r"added_tokens\.json.*id 5000"),
        ("sentencepiece", {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "never runs"),
        ("opt", {"merges.txt": None}, r"needs a merges\.txt"),
        ("opt", {"merges.txt": "no such\n"}, r"merges\.txt is not a tokenizer"),
        ("opt", {"merges.txt": ""}, r"merges\.txt .*cut short"),
    ],
)
def test_broken_files(load, name, files, message):
    with pytest.raises(InvalidArgument, match=message):
        load(name, files)


def test_tokenizer_json_decides_on_bos_and_a_conflict_is_logged(load, oracle, caplog):
    load("llama 2")
    assert "add_bos_token" not in caplog.text
    assert load("llama 2", config={"add_bos_token": False}).encode("") == oracle().encode("") == [1]
    assert "add_bos_token" in caplog.text


def test_a_stale_token_list_beside_tokenizer_json_only_warns(load, caplog):
    tokenizer = load("bytes", config={"added_tokens_decoder": {"0": {"content": "<renamed>"}}})
    assert tokenizer.encode("<s>") == [0]
    assert "<renamed>" in caplog.text


@pytest.mark.parametrize(("text", "message"), [("ab\ud83d", r"U\+D83D, at character 2"), (b"ab", "must be a string")])
def test_bad_text(load, text, message):
    with pytest.raises(InvalidArgument, match=message):
        load("bytes").encode(text)


def test_imports_no_framework():
    code = "import sys, jaxllm.text.stream, jaxllm.models.hf_config; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "torch", "transformers"} & set(modules)
