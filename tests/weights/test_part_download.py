"""A range of layers, from a hub."""

from safetensors.numpy import load_file

import jaxllm
from tests.weights.file_server import COMMIT, REPO


def test_only_its_own_layers_are_downloaded(tiny_llama, server):
    server.folders = {COMMIT: tiny_llama}
    with jaxllm.LLM(REPO, layers="1:3", kv_cache_tokens=64) as llm:
        assert "vocabulary.weight" not in llm.partition_specs
    tensors = load_file(tiny_llama / "model.safetensors")
    own = sum(values.nbytes for name, values in tensors.items() if ".1." in name or ".2." in name)
    assert own <= server.bytes_sent(".safetensors") < 1.03 * own
