import pytest

from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.planning.capacity import Device, choose_mesh, plan_model
from jaxllm.planning.paging import choose_layout
from jaxllm.planning.sizing import choose_limits, scratch_bytes
from tests.configs import GPT_OSS_120B, LLAMA_3_8B, LLAMA_3_70B, config_of


@pytest.mark.parametrize(
    ("settings", "mesh", "quantize", "compiled"),
    [(LLAMA_3_70B, "2x4", None, 559e6), (LLAMA_3_8B, "1x1", "int4", 412e6), (GPT_OSS_120B, "1x1", None, 631e6)],
)
def test_scratch_covers_the_largest_step_without_much_waste(settings, mesh, quantize, compiled):
    """`compiled` is the temp_size_in_bytes of a step of 2,048 tokens, as XLA (JAX 0.10.2) compiles it for an H100."""
    config, options = config_of(settings), Options(quantize=quantize, kernels="pallas")
    assert compiled < scratch_bytes(options, config, plan_model(config, parse_mesh(mesh))) < 1.5 * compiled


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
    """Else the kv_cache_tokens that it names would be refused. XLA compiles 412 MB of temporaries for this step."""
    (share,) = (best := choose_mesh(config_of(LLAMA_3_8B), Options(), [Device(24 * 10**9, 0, "gpu")])).shares
    assert 412e6 < 0.9 * 24e9 - share.weights - best.kv_tokens * share.kv_per_token < 1e9
