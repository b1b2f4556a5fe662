"""Trains two small vocabularies, and records in gguf_ids.json what llama.cpp makes of them.

Run `python -m tests.text.recorded.record_gguf_ids`, with llama-cpp-python installed.
"""

import io
import json
import random
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import sentencepiece
import tokenizers

from jaxllm.text.gguf_words import WORDS

TEXTS = [
    "",
    " Hello world",
    "it's I'M we'Ve they'll 'tis (don't)",
    "camelCaseWord XMLHttpRequest приветМир Ελληνικά Հայերեն",
    "3 33 1234567 3.14 a1  2\n\n3 ½ １２",
    "def f(x):\r\n\tif x<=$y|~z:\n        return `a/b`;\n/* c */\n\n\n   ",
    "a" + " " * 21 + "b  \u3000 \u00a0c ",
    "我想在apple工作1314151天～。안녕 नमस्ते cafe\u0301 😀👍!?",
    "<s>Hi</s> there<|end|>\n <tool>  x<|im_end|><|endoftext|> y<unk>",
]
ADDED = {"<|end|>": 3, "<tool>": 4, "<|im_end|>": 1, "<|endoftext|>": 3}  # with their types


def byte_level():
    """Its merges cross every border between words, so that a wrong cut shows."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=letters.alphabet()
    )
    pieces = [text[i : i + size] for text in TEXTS[:-1] for size in (2, 4) for i in range(len(text))]
    backend.train_from_iterator(pieces, trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġworld"]  # no merge makes the last
    return {
        "model": "gpt2",
        "tokens": [*tokens, *ADDED],
        "token_type": [3] * 3 + [1] * (len(tokens) - 3) + [*ADDED.values()],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def pieces():
    """Like Llama 2's, its runs of spaces come early and share the worst score."""
    rng, model = random.Random(0), io.BytesIO()
    words = " ".join(TEXTS[:5]).split()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=12)) for _ in range(200)),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    rows = [(trained.id_to_piece(i), trained.get_score(i), 6 if trained.is_byte(i) else 1) for i in range(len(trained))]
    rows[:3] = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3)]
    rows[259:259] = [("▁" * length, -1e9, 1) for length in (2, 4, 8, 3, 5, 6, 7)]
    rows += [(token, -1000.0, kind) for token, kind in ADDED.items()]
    tokens, scores, types = map(list, zip(*rows, strict=True))
    return {"model": "llama", "tokens": tokens, "scores": scores, "token_type": types}


def record(metadata, path):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    vocabulary = llama_cpp.llama_model_get_vocab(peer.model)
    return {
        "ids": [peer.tokenize(text.encode(), add_bos=True, special=True) for text in TEXTS],
        "ends": [id for id in range(peer.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, id)],
    }


def main():
    vocabularies = {
        name: {f"tokenizer.ggml.{key}": value for key, value in values.items()}
        for name, values in (("bytes", byte_level()), ("pieces", pieces()))
    }
    cases = {name: ("bytes", {"tokenizer.ggml.pre": name}) for name in WORDS} | {
        "no pre": ("bytes", {}),
        "no BOS": ("bytes", {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": False}),
        "end of turn": ("bytes", {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.eom_token_id": 1}),
        "Llama 2": ("pieces", {}),
        "Gemma": ("pieces", {"tokenizer.ggml.add_space_prefix": False}),
        "Phi-3": ("pieces", {"general.name": "Phi3"}),
        "EOS alone": ("pieces", {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}),
        "BOS out of range": ("pieces", {"tokenizer.ggml.bos_token_id": 2**32 - 1}),
    }
    with tempfile.TemporaryDirectory() as folder:
        found = {
            name: {"vocabulary": base, "metadata": more} | record(vocabularies[base] | more, Path(folder) / "v.gguf")
            for name, (base, more) in cases.items()
        }
    text = json.dumps({"texts": TEXTS, "vocabularies": vocabularies, "cases": found}, separators=(",", ":"))
    Path(__file__).with_name("gguf_ids.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
