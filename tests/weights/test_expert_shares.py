"""What one host of a tensor split downloads of a mixture of experts."""

import json

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape
from jaxllm.base.options import Options
from jaxllm.kernels.formats import FLOAT32
from jaxllm.planning.capacity import plan_model
from jaxllm.runner.opening import open_model, open_tensors
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.slicing import stack_cuts
from tests.models.families import CONFIGS, in_mxfp4, published
from tests.weights.file_server import COMMIT, REPO


def read_experts(model, server, rank):
    """As the loader of one of five devices would. Returns the bytes that it downloads, past the header."""
    opened = open_model(Options(model))
    tensors, plan = open_tensors(opened), plan_model(opened.config, MeshShape(1, 5), spans_hosts=True)
    stacks = [each for each in tensors.model.declarations().values() if each.experts and each.columns]
    parts = [cut.part for each in stacks for cuts in stack_cuts(each, plan, FLOAT32, 0, rank) for cut in cuts]
    formats = [tensors.format(part.name) for part in parts]
    server.sent.clear()
    tensors.fetch(parts)
    for part, format in zip(parts, formats, strict=True):
        tensors.read(part, format)
    return sum(count for file, count in server.sent if not file.endswith(".json"))


@pytest.mark.parametrize("form", ["apart", "transposed", "mxfp4", "converted"])
def test_a_host_downloads_only_its_own_experts(server, tmp_path, form):
    family = "mixtral" if form == "apart" else "gpt_oss"
    folder = in_mxfp4(tmp_path)[0] if form == "mxfp4" else published(tmp_path, family)
    if form == "converted":
        convert(open_source(folder), folder := tmp_path / "converted")
    server.folders = {COMMIT: folder}
    config = CONFIGS[family]
    weights = 3 * config["hidden_size"] * config["intermediate_size"] * config["num_hidden_layers"]
    sent = read_experts(f"{server.url}/files/{COMMIT}" if form == "converted" else REPO, server, rank=3)
    assert sent == pytest.approx(weights * (17 / 32 if form == "mxfp4" else 4), rel=0.001)  # chunks have checksums


def test_a_model_that_cannot_run_is_refused_before_any_weight_is_asked_for(server, tmp_path):
    folder = server.folders[COMMIT] = published(tmp_path, "mixtral")
    config = CONFIGS["mixtral"] | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidArgument, match=r"model_type deepseek_v3\) is not supported.*gemma3.*gpt_oss.*qwen3_moe"):
        open_model(Options(REPO))
    assert not [path for _, path, _ in server.requests if "safetensors" in path]
