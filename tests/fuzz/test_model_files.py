"""A damaged file either loads, or is refused by a JaxllmError that names it. Neither takes much memory."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from jaxllm.base.errors import JaxllmError
from jaxllm.base.options import Options
from jaxllm.kernels.formats import FLOAT32, FORMATS
from jaxllm.models.generation_defaults import NEUTRAL
from jaxllm.models.registry import ARCHITECTURES
from jaxllm.runner.opening import open_model, open_tensors, open_tokenizer
from jaxllm.weights.adapter_config import CONFIG, REFUSED, USED
from jaxllm.weights.checkpoint import MANIFEST
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from tests import tiny
from tests.fuzz.damage import damaged, damaged_bytes, damaged_json
from tests.weights.folders import INDEX

MAX_BYTES = 50 << 20
WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
LLAMA = tiny.LLAMA | {"num_hidden_layers": 1}
ROPE = {"factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = [
    LLAMA | {"rope_scaling": ROPE | {"type": "yarn", "beta_fast": 8, "mscale": 1, "mscale_all_dim": 2}},
    LLAMA | {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
    LLAMA | {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["sliding_attention"]},
    *(tiny.BLOOM, tiny.OPT, tiny.GPT2),
]
CONFIG_WORDS = (
    *ARCHITECTURES,
    *("architectures", "auto_map", "dtype", "quantization_config", "quant_method", "transformers_weights"),
    *("rope_theta", "rope_scaling", "attention_factor", "sliding_window", "word_embed_proj_dim", "eos_token_id"),
)
TOKEN = {"content": "<|im_end|>", "special": True, "lstrip": False}
TOKEN_FILES = {
    "tokenizer_config.json": {
        "tokenizer_class": "GPT2Tokenizer",
        "eos_token": TOKEN,
        "added_tokens_decoder": {"2": TOKEN},
        "additional_special_tokens": ["<|im_start|>"],
        "chat_template": [{"name": "default", "template": "{{ messages[0].content }}"}],
    },
    "special_tokens_map.json": {"eos_token": TOKEN, "extra_special_tokens": {"image_token": "<image>"}},
    "added_tokens.json": {"<tool>": tiny.VOCAB},
}
TOKEN_WORDS = ("bos_token", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "content", "LlamaTokenizer")


def read_tensors(model, **options):
    tensors = open_tensors(open_model(Options(model, **options)))
    for name, tensor in tensors.declared.items():
        tensors.format(name)
        tensors.fetch([part := Slice(name, *map(range, tensor.shape))])
        assert tensors.read(part, FLOAT32).shape == tensor.shape


def check(path, content, load, named=None):
    """`named` is a pattern for the message, where the fault may as well lie with the file that this one refers to."""
    good = path.read_bytes()
    path.write_bytes(content)
    tracemalloc.start()
    try:
        load()
    except JaxllmError as error:
        assert re.search(named or re.escape(path.name), str(error))
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        path.write_bytes(good)
    assert peak < MAX_BYTES


def damaged_safetensors(path):
    good = path.read_bytes()
    start = 8 + int.from_bytes(good[:8], "little")
    header = json.loads(good[8:start])
    headers = damaged_json(header, [*header, "F16", "BF16", "I8", "lm_head.qweight"])
    whole = headers.map(lambda text: len(text).to_bytes(8, "little") + text + good[start:])
    return st.one_of(whole, whole.map(bytes), damaged_bytes(good, within=start))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("fuzz")
    model = tiny.write_model(root / "model", LLAMA)
    (model / "generation_config.json").write_text("{}")
    convert(open_source(model), root / "converted", "int4")
    sharded = shutil.copytree(model, root / "sharded")
    (sharded / WEIGHTS).rename(sharded / "shard.safetensors")
    (sharded / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(open_source(model).names(), "shard.safetensors")})
    )
    for number, config in enumerate(CONFIGS):
        tiny.write_model(root / str(number), config, tokenizer=False)

    (root / "adapter").mkdir()
    shapes = {"A.weight": (2, 72), "B.weight": (72, 2), "magnitude_vector": (72,)}
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    save_file(
        {f"{module}.lora_{k}": np.ones(shape, np.float32) for k, shape in shapes.items()}, root / "adapter" / ADAPTER
    )
    settings = {"peft_type": "LORA", "r": 2, "use_dora": True, "target_modules": ["q_proj"], "layers_to_transform": [0]}
    (root / "adapter" / CONFIG).write_text(json.dumps(settings | {"alpha_pattern": {"q_proj": 4}}))

    bpe = json.loads((model / "tokenizer.json").read_text())["model"]
    for name in ("json", "merges"):
        folder = shutil.copytree(model, root / name)
        for file, content in TOKEN_FILES.items():
            (folder / file).write_text("{}" if file == "tokenizer_config.json" else json.dumps(content))
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(bpe["vocab"]))
    (folder / "merges.txt").write_text("".join(f"{left} {right}\n" for left, right in bpe["merges"]))
    (folder / "added_tokens.json").write_text(json.dumps({"<tool>": len(bpe["vocab"])}))

    for name in ("model", "converted", "sharded"):  # undamaged, all of them load
        read_tensors(root / name, adapter=root / "adapter")
    assert all(open_tokenizer(open_model(Options(root / name))).encode("Hello") for name in ("json", "merges"))
    return root


@given(data=st.data())
def test_safetensors_headers(folders, data):
    path = folders / "model" / WEIGHTS
    check(path, data.draw(damaged_safetensors(path)), lambda: read_tensors(path.parent))


@given(data=st.data())
def test_indexes(folders, data):
    path = folders / "sharded" / INDEX
    good = json.loads(path.read_text())
    content = data.draw(damaged(good, [*good["weight_map"], "config.json", "lm_head.qweight"]))
    check(path, content, lambda: read_tensors(path.parent), rf"{INDEX}|sharded/[^ ]")


@given(data=st.data())
def test_manifests(folders, data):
    path = folders / "converted" / MANIFEST
    good = json.loads(path.read_text())
    content = data.draw(damaged(good, [*good["tensors"], *FORMATS, "added_tokens.json"]))
    check(path, content, lambda: read_tensors(path.parent), rf"{MANIFEST}|converted/[^ ]")


@given(data=st.data(), number=st.integers(0, len(CONFIGS) - 1))
def test_configs(folders, data, number):
    path = folders / str(number) / "config.json"
    check(path, data.draw(damaged(CONFIGS[number], CONFIG_WORDS)), lambda: read_tensors(path.parent))


@given(content=damaged({"eos_token_id": [2, 3], "temperature": 0.6}, list(NEUTRAL)))
def test_generation_configs(folders, content):
    check(folders / "model/generation_config.json", content, lambda: open_model(Options(folders / "model")))


@given(data=st.data())
def test_adapter_configs(folders, data):
    path = folders / "adapter" / CONFIG
    content = data.draw(damaged(json.loads(path.read_text()), [*USED, *REFUSED[:2], "q_proj"]))
    check(path, content, lambda: read_tensors(folders / "model", adapter=path.parent))


@given(data=st.data())
def test_adapter_headers(folders, data):
    path = folders / "adapter" / ADAPTER
    content = data.draw(damaged_safetensors(path))
    check(path, content, lambda: read_tensors(folders / "model", adapter=path.parent), f"{ADAPTER}|{CONFIG}")


@pytest.mark.parametrize("layout", ["json", "merges"])
@given(data=st.data(), file=st.sampled_from(list(TOKEN_FILES)))
def test_tokenizer_configs(folders, layout, data, file):
    def load():
        tokenizer = open_tokenizer(open_model(Options(folders / layout)))
        assert tokenizer.decode(tokenizer.encode("Hello world"))

    content = data.draw(damaged(TOKEN_FILES[file], TOKEN_WORDS))
    check(folders / layout / file, content, load, "|".join(TOKEN_FILES))


@pytest.mark.parametrize(("shape", "chunk"), [([250_000, 8192], [1, 1]), ([331, 72], [2**20, 2**20])])
def test_chunks_that_would_fill_the_memory(tmp_path, shape, chunk):
    tensors = {"lm_head.weight": {"shape": shape, "format": "float32", "chunk": chunk}}
    (tmp_path / MANIFEST).write_text(
        json.dumps({"format_version": 1, "quantize": None, "files": [], "tensors": tensors})
    )
    with pytest.raises(JaxllmError, match=f"{MANIFEST} is damaged.*chunk"):
        open_source(tmp_path)


def test_a_shard_whose_name_is_too_long(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "x" * 300}}))
    with pytest.raises(JaxllmError, match=r"cannot read .*/xxx"):
        open_source(tmp_path).info("a")


@pytest.mark.parametrize(
    ("file", "content"),
    [("added_tokens.json", {"\ud800": 0}), ("tokenizer_config.json", {"added_tokens_decoder": {"9" * 5000: "a"}})],
)
def test_tokens_that_python_cannot_pass_on(folders, tmp_path, file, content):
    (shutil.copytree(folders / "json", tmp_path / "model") / file).write_text(json.dumps(content))
    with pytest.raises(JaxllmError, match=file):
        open_tokenizer(open_model(Options(tmp_path / "model")))
