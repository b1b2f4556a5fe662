import pytest

from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.planning.capacity import Device, choose_mesh, plan_model
from jaxllm.planning.paging import choose_layout
from jaxllm.planning.sizing import choose_limits, scratch_bytes
from tests.configs import BLOOM_176B, GPT_OSS_120B, LLAMA_3_8B, QWEN3_30B, config_of

BLOOM_7B = BLOOM_176B | {"n_embed": 4096, "n_layer": 30, "num_attention_heads": 32}


@pytest.mark.parametrize(("settings", "compiled"), [(LLAMA_3_8B, 1031e6), (BLOOM_7B, 1623e6), (QWEN3_30B, 971e6)])
def test_scratch_covers_the_largest_step_without_much_waste(settings, compiled):
    """`compiled` is a runner's `needs().scratch` and blank inputs, as XLA (JAX 0.12.1) compiles for an H100."""
    config, options = config_of(settings), Options(kernels="pallas")
    assert compiled < scratch_bytes(options, config, plan_model(config, parse_mesh("1x1"))) < 1.25 * compiled


@pytest.mark.parametrize("context", [1000, 1005, 1008, 1009])
def test_a_context_just_above_a_pool_with_windows(context):
    config, options = config_of(GPT_OSS_120B), Options(kv_cache_tokens=1000, max_context=context)
    layout = choose_layout(config, [range(36)])
    assert choose_limits(options, config, 1, True, 10**6, False, layout).max_context == context


def test_a_little_more_free_memory_seldom_changes_an_accelerator_s_programs():
    config, rooms = config_of(LLAMA_3_8B), range(400_000, 408_000, 16)
    pools = {choose_limits(Options(), config, 1, False, room, True).kv_tokens for room in rooms}
    assert len(pools) <= 2 and all(0.85 * rooms[0] <= tokens < 0.88 * rooms[-1] for tokens in pools)


def test_the_plan_leaves_an_accelerator_s_steps_their_scratch_space():
    """Else the kv_cache_tokens that it names would be refused."""
    (share,) = (best := choose_mesh(config_of(LLAMA_3_8B), Options(), [Device(24 * 10**9, 0, "gpu")])).shares
    assert 1031e6 < 0.9 * 24e9 - share.weights - best.kv_tokens * share.kv_per_token < 1300e6


def test_a_script_on_a_nearly_full_card_keeps_a_useful_context_and_more_room_never_gives_less():
    config, rooms = config_of(LLAMA_3_8B), range(32, 80_000, 208)
    pools = [choose_limits(Options(), config, 1, False, room, False).kv_tokens for room in rooms]
    assert pools == sorted(pools)
    assert all(min(0.8 * room, 4096) <= tokens <= room for room, tokens in zip(rooms, pools, strict=True))
