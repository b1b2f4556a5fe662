import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size, parse_size
from jaxllm.engine.step import Limits
from jaxllm.mesh.devices import make_mesh
from jaxllm.mesh.hosts import Hosts
from jaxllm.planning.capacity import USABLE, Device, choose_mesh, place, plan_model, shares
from jaxllm.planning.footprint import Footprint
from jaxllm.runner.adapters import abstract_adapters
from jaxllm.runner.build import load_network
from jaxllm.runner.opening import open_model, open_tensors
from tests import tiny
from tests.configs import BLOOM_176B, GEMMA_3_4B, GPT_OSS_120B, LLAMA_3_8B, LLAMA_3_70B, QWEN3_30B, config_of
from tests.models.families import CONFIGS

GB = 10**9
MODELS = {
    "llama": tiny.LLAMA,
    "qwen3": tiny.LLAMA | {"model_type": "qwen3", "tie_word_embeddings": True, "attention_bias": True},
    "bloom": tiny.BLOOM,
    "opt": tiny.OPT | {"word_embed_proj_dim": 20, "do_layer_norm_before": False},
    "gpt2": tiny.GPT2,
    **{family: CONFIGS[family] for family in ("qwen3_moe", "gpt_oss")},
}


def device_bytes(array):
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def filled_bytes(params, device):
    """Of the slots that the loader wrote to. The others are untouched memory."""
    blocks = [s.data for array in jax.tree.leaves(params) for s in array.addressable_shards if s.device == device]
    return sum(slot.nbytes for block in jax.device_get(blocks) for slot in block if slot.any())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": "1x1"},
        {"mesh": "3x1", "dtype": "float32", "kernels": "xla"},
        {"mesh": "2x2", "quantize": "int8", "kv_dtype": "int8"},
        {"mesh": "2x4", "quantize": "int4", "kernels": "xla"},
    ],
    ids=lambda settings: settings["mesh"],
)
def test_figures_equal_a_real_load(tmp_path, name, settings):
    folder = tiny.write_model(tmp_path, MODELS[name], dtype="bfloat16", tokenizer=False, torch_dtype="bfloat16")
    opened = open_model(Options(folder, **settings))
    config, options = opened.config, opened.options
    network, params = load_network(options, open_tensors(opened), make_mesh(parse_mesh(options.mesh)), Hosts())
    on_cpu = shares(config, options, network.plan, "cpu")
    for stage, devices in enumerate(network.mesh.devices):  # a stage's first device holds a part of everything
        assert on_cpu[stage * len(devices)].weights == filled_bytes(params, devices[0])
    assert {share.kv_per_token for share in on_cpu} == {device_bytes(network.cache(network.layout.tables)) // 16}
    if options.kernels == "xla":
        allocated = sum(map(device_bytes, jax.tree.leaves(params)))
        assert {share.weights for share in shares(config, options, network.plan, "gpu")} == {allocated}


@pytest.mark.parametrize("settings", [{"mesh": "2x3", "quantize": "int8"}, {"mesh": "1x1", "dtype": "float32"}])
def test_the_slots_for_adapters_are_counted(tiny_llama, settings):
    opened = open_model(Options(tiny_llama, max_adapter_rank=6, **settings))
    mesh = make_mesh(parse_mesh(settings["mesh"]))
    network, _ = load_network(opened.options, open_tensors(opened), mesh, Hosts())
    slots = abstract_adapters(network, Limits(1, 1, 1, 1, adapters=8, adapter_rank=6))
    both, plain = (
        shares(opened.config, each, network.plan, "gpu")[0] for each in (opened.options, Options(**settings))
    )
    assert both.weights - plain.weights == sum(map(device_bytes, jax.tree.leaves(slots)))


@pytest.mark.parametrize(("settings", "parameters"), [(LLAMA_3_70B, 70_553_706_496), (BLOOM_176B, 176_247_271_424)])
def test_large_models_have_their_published_size(settings, parameters):
    config = config_of(settings)
    (whole,) = shares(config, Options(dtype="float32"), plan_model(config, parse_mesh("1x1")), "gpu")
    assert (whole.weights, whole.padding, whole.sent) == (4 * parameters, 0, 0)


def test_an_int8_cache_holds_nearly_twice_the_tokens():
    default, small = (choose(hosts(24), kv_dtype=kv_dtype).kv_tokens for kv_dtype in (None, "int8"))
    assert 1.95 < small / default < 2


def test_padding_is_what_no_weight_fills():
    config, options = config_of(LLAMA_3_70B), Options(dtype="float32")
    parts = shares(config, options, plan_model(config, parse_mesh("2x3"), (50, 30)), "gpu")
    repeated_norms = 2 * (2 * 80 + 1) * 8192
    assert sum(part.weights - part.padding for part in parts) == 4 * (70_553_706_496 + repeated_norms)
    assert parts[0].padding < parts[2].padding < parts[5].padding


def test_bytes_sent():
    config = config_of(LLAMA_3_8B)

    def traffic(mesh, platform="cpu", **options):
        parts = shares(config, Options(**options), plan_model(config, parse_mesh(mesh)), platform)
        return [(part.sent, part.received) for part in parts]

    assert traffic("2x1") == [(4 * 4096, 0), (0, 4 * 4096)]
    assert traffic("2x1", "gpu") == traffic("2x1", sync_dtype="bfloat16") == [(2 * 4096, 0), (0, 2 * 4096)]
    assert traffic("2x1", sync_dtype="int8")[0][0] == 4096 + 2 * 4096 // 32
    assert traffic("1x2") == [((2 * 32 * 4096 + 4096 + 128256 // 2) * 4,) * 2] * 2


def choose(devices, settings=LLAMA_3_8B, spares=False, **options):
    return choose_mesh(config_of(settings), Options(**options), devices, spares)


def hosts(*gigabytes):
    return [Device(int(size * GB), host) for host, size in enumerate(gigabytes)]


def test_a_stage_stays_within_a_host():
    assert str(choose([Device(80 * GB, 0, "gpu")] * 8, LLAMA_3_70B).shape) == "1x8"
    assert str(choose(hosts(8, 8, 8)).shape) == "3x1"
    mixed = choose([Device(80 * GB, "ab"[index % 2], "gpu") for index in range(8)], LLAMA_3_70B)
    assert (str(mixed.shape), mixed.devices) == ("2x4", (0, 2, 4, 6, 1, 3, 5, 7))


def test_one_cpu_host_is_one_device():
    assert str(choose([Device(4 * GB)] * 8).shape) == "1x1"
    assert choose([Device(4 * GB)] * 8, stage_layers=(20, 12)).stage_layers == (20, 12)


def test_stages_follow_speed_as_far_as_memory_allows():
    assert choose(hosts(32, 32)).stage_layers == (17, 15)
    assert choose([Device(32 * GB, 0, speed=3), Device(32 * GB, 1)]).stage_layers == (26, 6)
    tight = choose([Device(8 * GB, 0, speed=3), Device(32 * GB, 1)])
    assert tight.stage_layers == (13, 19)
    assert tight.shares[0].weights + 4096 * tight.shares[0].kv_per_token <= 8 * GB * USABLE


def test_unequal_stages_save_no_memory_on_accelerators():
    assert choose(hosts(6, 16)).fits
    with pytest.raises(InvalidArgument, match=r"on a device that has 6\.00 GB"):
        choose([Device(6 * GB, 0, "gpu"), Device(16 * GB, 1, "gpu")])


def test_a_preferred_mesh_is_taken_only_if_it_can_be():
    preferred = choose(hosts(4, 16, 16), spares=True, mesh="1x2")
    assert (str(preferred.shape), preferred.devices) == ("1x2", (1, 2))
    assert str(choose(hosts(16, 16), mesh="2x4").shape) == "2x1"
    assert str(choose(hosts(6, 16), mesh="1x2").shape) == "2x1"


def test_spares_are_left_out():
    assert choose(hosts(16, 0.1, 16), spares=True).devices == (0, 2)
    assert str(choose(hosts(*[1] * 5), tiny.LLAMA, spares=True).shape) == "4x1"
    assert str(choose(hosts(*[1] * 5), tiny.LLAMA).shape) == "1x5"


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ([], {}, "no devices"),
        (hosts(4, 4), {}, r"8.00 GB in all: its weights take 16.1 GB.*quantize to int8 or int4"),
        (hosts(0, 0), {}, "a device that has 0 B"),
        (hosts(16, 16), {"kv_cache_tokens": 10**6}, "1000000 tokens 131 GB.*lower kv_cache_tokens"),
        (hosts(8, 32), {"stage_layers": (30, 2)}, "leave stage_layers out"),
        (hosts(16, 16), {"stage_layers": (10, 11, 11)}, "3 stages, which 2 devices cannot form"),
        (hosts(16, 16), {"stage_layers": (10, 11)}, "add up to the model's 32 layers"),
    ],
)
def test_the_error_says_why_nothing_fits(devices, options, message):
    with pytest.raises(InvalidArgument, match=message):
        choose(devices, **options)


def test_sizes():
    sizes = {"16GB": 16 * GB, "16GiB": 16 << 30, "80G": 80 * GB, " 1.5 tb ": 1500 * GB, "512Mi": 1 << 29, "9B": 9}
    assert {text: parse_size("size", text) for text in sizes} == sizes
    for text in ("16", "", "GB", "-1GB", "0GB", "1e9GB", "16 apples", "9" * 400 + "GB"):
        with pytest.raises(InvalidArgument, match="size must be a size with its unit"):
            parse_size("size", text)
    assert list(map(format_size, (0, 999, 999_600, 16 << 30))) == ["0 B", "999 B", "1.00 MB", "17.2 GB"]


def test_planning_starts_no_back_end(tiny_llama):
    """JAX would refuse this platform."""
    command = [sys.executable, "-m", "jaxllm", "plan", tiny_llama, "--memory", "1GB"]
    assert b"--mesh 1x1" in subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "none"})


@pytest.mark.parametrize(
    ("settings", "stored", "read"),
    [
        (QWEN3_30B, 2 * 30.53e9, 2 * 3.04e9),  # of its 3.35 billion active parameters, 0.31 are the embedding
        (GPT_OSS_120B, 65.25e9, 5.0e9),  # 5.1 billion active parameters, 3.6 of them in MXFP4
    ],
)
@pytest.mark.parametrize("axis", ["experts", "expert_mlp"])
def test_experts_are_stored_once_and_mostly_not_read(settings, stored, read, axis):
    config, options = config_of(settings), Options(partition_rules={axis: "tensor"})
    parts = place(config, options, [Device(80 * GB)] * 4, parse_mesh("2x2")).shares
    assert sum(share.weights for share in parts) == pytest.approx(stored, rel=0.005)
    assert sum(share.read for share in parts) == pytest.approx(read, rel=0.015)


@pytest.mark.parametrize(("tokens", "devices"), [(1, 2), (1, 8), (6, 3), (64, 4)])
def test_the_busiest_device_is_as_busy_as_in_random_draws(tokens, devices):
    config, rng = config_of(QWEN3_30B), np.random.default_rng(0)
    plan = plan_model(config, parse_mesh(f"1x{devices}"), None, [("experts", "tensor")])
    chosen = (rng.random((300, tokens, 128)).argsort() < 8).any(axis=1)
    busiest = np.max([chosen[:, own].sum(axis=1) for own in plan.splits["experts"].ranges], axis=0)
    assert Footprint(config, Options(), plan, True).experts_chosen(tokens) == pytest.approx(busiest.mean(), rel=0.08)


def test_a_long_context_fits_where_most_layers_slide():
    """In every layer, Gemma 3's 131,072 tokens would take 18 GB."""
    config, options = config_of(GEMMA_3_4B), Options(max_context=131072)
    assert choose_mesh(config, options, [Device(16 * GB, platform="gpu")]).context == 131072
    with pytest.raises(InvalidArgument, match=r"a KV cache of 2\d{4} tokens 3\.\d+ GB"):
        choose_mesh(config, options, [Device(12 * GB, platform="gpu")])


def test_a_mesh_is_preferred_whose_windows_let_the_pool_hold_the_context():
    config = config_of(CONFIGS["gpt_oss"])
    options = Options(kv_cache_tokens=1024, max_context=1984, max_step_tokens=16)
    assert str(choose_mesh(config, Options(kv_cache_tokens=1024), hosts(8, 8)).shape) == "2x1"
    assert str(choose_mesh(config, options, hosts(8, 8)).shape) == "1x2"
