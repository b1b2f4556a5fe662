"""Tiny tokenizers, trained here and laid out as each generation of model folders has them."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxllm.text.tokenizer import load_tokenizer

WORDS = "Hello world the quick brown fox jumps over a lazy dog it's ABC DEF café naïve 12 2024 , . ! ?".split()  # noqa: SIM905
RARE = [" ", "  ", "\n", "\n\n", "\t", "😀", "你好", "e\u0301", "ﬁ", "Z", "<s>", "</s>", "<tool>", "<|endoftext|>"]


def corpus():
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=12)) for _ in range(200)]


def train_sentencepiece(model_type="bpe", **options):
    llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_writer=model,
        model_type=model_type,
        vocab_size=380,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **llama | options,
    )
    return model.getvalue()


def llama_json(model):
    """A tokenizer.json as transformers 4 wrote it for Llama 2."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {processor.id_to_piece(i): i for i in range(len(processor))}
    merges = [(p[:i], p[i:]) for p in ids for i in range(1, len(p)) if p[:i] in ids and p[i:] in ids]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def gemma_json(model):
    """Unlike Llama's, it puts no space before a text."""
    backend = tokenizers.Tokenizer.from_str(llama_json(model))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("\n\n", "▁▁")])
    return backend.to_str()


def train_bytes():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<s>", "</s>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(corpus(), trainer)
    return backend


@pytest.fixture(scope="session")
def layouts():
    """For each layout's name, its files' contents."""
    model, byte_level = train_sentencepiece(), train_bytes()
    size = len(sentencepiece.SentencePieceProcessor(model_proto=model))
    bpe = json.loads(byte_level.to_str())["model"]
    pair = {
        "vocab.json": bpe["vocab"],
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in bpe["merges"]),
    }
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    llama = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **ends}
    old_end = {"__type": "AddedToken", "content": "</s>", "lstrip": False, "rstrip": False, "normalized": True}
    tool = {"content": "<tool>", "special": False, "normalized": False, "rstrip": True}
    spm, fast, plain = {"tokenizer.model": model}, {"tokenizer.json": llama_json(model)}, byte_level.to_str()
    gemma = llama | {"tokenizer_class": "GemmaTokenizer", "unk_token": "<unk>", "pad_token": "<unk>"}
    phi3 = {"legacy": False, "added_tokens_decoder": {str(size): tool | {"special": True}}}
    byte_level.enable_truncation(4)
    byte_level.enable_padding(length=64)

    def layout(model_type, files, config):
        return {"config.json": {"model_type": model_type}, "tokenizer_config.json": config, **files}

    return {
        "sentencepiece": layout("llama", spm, llama),
        "sentencepiece legacy": layout("llama", spm, llama | {"legacy": True, "add_eos_token": True}),
        "sentencepiece bare ends": layout("llama", spm, llama | {"add_bos_token": False, "add_prefix_space": False}),
        "sentencepiece 4.2x": layout(
            "llama",
            spm
            | {
                "added_tokens.json": {"<|endoftext|>": size + 1, "<tool>": size},
                "special_tokens_map.json": {"pad_token": "<|endoftext|>"},
            },
            llama | {"eos_token": old_end},
        ),
        "sentencepiece 4.34": layout("llama", spm, llama | {"added_tokens_decoder": {str(size): tool}}),
        "sentencepiece mistral": layout("mistral", spm, llama),
        "unigram": layout("mistral", {"tokenizer.model": train_sentencepiece("unigram")}, llama),
        "normalizing": {
            "tokenizer.model": train_sentencepiece(normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
        },
        "llama 2": layout("llama", fast, llama | {"legacy": False}),
        "llama 2 legacy": layout("llama", fast, llama | {"legacy": True}),
        "mistral": layout("mistral", fast, llama | {"legacy": True}),
        "mixtral": layout("mixtral", fast, llama | {"legacy": True}),
        "phi3": layout("phi3", fast, llama | phi3),
        "gemma": layout("gemma2", {"tokenizer.json": gemma_json(model)}, gemma),
        "bytes": layout("llama", {"tokenizer.json": plain}, {"tokenizer_class": "PreTrainedTokenizerFast", **ends}),
        "bytes called llama": layout("llama", {"tokenizer.json": plain}, llama | {"add_bos_token": False}),
        "bloom": layout("bloom", {"tokenizer.json": byte_level.to_str()}, {"tokenizer_class": "BloomTokenizerFast"}),
        "opt": layout("opt", pair, {"add_bos_token": True, "bos_token": old_end, "eos_token": old_end}),
        "qwen": layout("qwen2", pair, {"added_tokens_decoder": {str(len(bpe["vocab"])): tool}, "bos_token": None}),
    }


@pytest.fixture
def load(layouts, tmp_path):
    """Writes a layout to tmp_path and loads it. `config` amends tokenizer_config.json; None leaves a file out."""

    def load(name, files=(), config=(), **options):
        contents = layouts[name] | dict(files)
        if config:
            contents["tokenizer_config.json"] = contents["tokenizer_config.json"] | config
        for filename, data in contents.items():
            data = json.dumps(data) if isinstance(data, dict) else data
            if data is not None:
                (tmp_path / filename).write_bytes(data.encode() if isinstance(data, str) else data)
        return load_tokenizer(lambda file: tmp_path / file if (tmp_path / file).exists() else None, **options)

    return load


@pytest.fixture
def oracle(tmp_path):
    """Gives transformers' tokenizer for what `load` wrote."""
    transformers = pytest.importorskip("transformers")
    return lambda: transformers.AutoTokenizer.from_pretrained(tmp_path)


@pytest.fixture(scope="session")
def texts():
    rng = random.Random(1)
    parts = [*WORDS, *(f" {word}" for word in WORDS), *RARE * 2]
    return ["", " ", "Hello world " * 200, *("".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(150))]
