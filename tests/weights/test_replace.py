"""LLM.load_weights, against loading the same tensors from files."""

import tracemalloc

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

import jaxllm
from tests import tiny

IDS = tiny.random_ids(40)
SMALL = {"mesh": "2x2", "dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 96}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
UP, KEY = "model.layers.1.mlp.up_proj.weight", "model.layers.3.self_attn.k_proj.weight"


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def sharded(array):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[6:8])
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*[None] * (array.ndim - 1), "data")))


@pytest.mark.parametrize(
    ("config", "quantize"),
    [(tiny.LLAMA, None), (tiny.LLAMA, "int4"), (tiny.BLOOM, None)],
    ids=["llama", "int4", "bloom"],
)
def test_new_weights_equal_a_fresh_load(tmp_path, config, quantize):
    old, new = (tiny.write_model(tmp_path / str(seed), config, seed=seed, tokenizer=False) for seed in (0, 1))
    with jaxllm.LLM(new, quantize=quantize, **SMALL) as fresh:
        logits, tokens = fresh.logits(IDS), fresh.generate(IDS, **GREEDY).token_ids
    tensors = {name: sharded(array) for name, array in tensors_of(new).items()}
    with jaxllm.LLM(old, quantize=quantize, **SMALL) as llm:
        llm.logits(IDS)
        assert llm.generate(IDS, **GREEDY).token_ids != tokens
        compiled = dict(llm._runner._programs)
        llm.load_weights(tensors)
        done = llm.generate(IDS, **GREEDY)
        assert (done.token_ids, done.usage.cached_tokens) == (tokens, 0)
        np.testing.assert_array_equal(llm.logits(IDS), logits)
        assert llm._runner._programs == compiled


def test_partial_updates_add_up_and_a_bad_one_changes_nothing(tmp_path, tiny_llama):
    tensors = tensors_of(tiny_llama)
    changes = {UP: -tensors[UP], KEY: 2 * tensors[KEY], UP.replace("1", "0"): tensors[UP]}
    save_file(tensors | changes, tiny.write_model(tmp_path, tiny.LLAMA, tokenizer=False) / "model.safetensors")
    with jaxllm.LLM(tmp_path, **SMALL) as fresh, jaxllm.LLM(tiny_llama, **SMALL) as llm:
        for name, array in changes.items():
            for bad, message in [
                ({UP: tensors[UP].T}, "transpose it"),
                ({UP.replace("up_", "upp_"): tensors[UP]}, f"the nearest is {UP}"),
                ({KEY: tensors[KEY] * 0, UP: tensors[UP] * np.nan}, "NaN"),
                ([tensors[UP]], "mapping"),
            ]:
                with pytest.raises(jaxllm.InvalidArgument, match=message):
                    llm.load_weights(bad)
            llm.load_weights({name: array})
        np.testing.assert_array_equal(llm.logits(IDS), fresh.logits(IDS))


def test_repeated_updates_keep_one_copy_in_the_models_own_type(tmp_path):
    folder = tiny.write_model(tmp_path, tiny.LLAMA, dtype="float16", tokenizer=False)
    tensors = {name: array.astype(np.float32) for name, array in tensors_of(folder).items()}
    with jaxllm.LLM(folder, kv_cache_tokens=96) as llm:
        tracemalloc.start()
        for _ in range(8):
            llm.load_weights(tensors)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        tracemalloc.stop()
        assert sum(trace.size for trace in arrays.traces) < 0.6 * sum(array.nbytes for array in tensors.values())
        with pytest.raises(jaxllm.InvalidArgument, match="float16 cannot hold"):
            llm.load_weights({UP: tensors[UP] * 1e6})
