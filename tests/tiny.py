"""Tiny models with awkward sizes and random weights, written as Hugging Face folders. Needs no torch."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB = 331
ENDS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = ENDS | {
    "model_type": "llama",
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
BLOOM = ENDS | {"model_type": "bloom", "hidden_size": 60, "n_layer": 3, "n_head": 6}
OPT = ENDS | {
    "model_type": "opt",
    "hidden_size": 50,
    "ffn_dim": 90,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
    "max_position_embeddings": 256,
}
GPT2 = ENDS | {"model_type": "gpt2", "n_embd": 60, "n_layer": 3, "n_head": 6, "n_positions": 128}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder, config, *, seed=0, dtype="float32", tokenizer=True, **changes):
    """The weights are large enough that a wrong position, bias or norm shows in the logits."""
    from jaxllm.models.hf_config import read_config
    from jaxllm.models.registry import build_model
    from jaxllm.weights.declared import declared_tensors

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    model = build_model(read_config(lambda name: folder / name if (folder / name).exists() else None))
    rng, tensors = np.random.default_rng(seed), {}
    for tensor in declared_tensors(model).values():
        values = rng.standard_normal(tensor.saved_shape)
        if len(tensor.shape) == 2:
            values *= 1.5 / np.sqrt(tensor.shape[1])
        else:
            values = 0.3 * values + tensor.saved_name.endswith("weight")
        tensors[tensor.saved_name] = values.astype(dtype)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if tokenizer:
        write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "Hello world. The capital of France is Paris, and the quick brown fox jumps over the lazy dog. user assistant"
    )
    tokenizer.train_from_iterator([text] * 3, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, count).tolist()
