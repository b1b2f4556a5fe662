"""NVIDIA cards that exist only as a description. XLA's CUDA compiler builds programs for them, and nothing can run."""

from importlib.util import find_spec

import jax
import pytest
from jax.experimental import topologies

needs_cuda_compiler = pytest.mark.skipif(
    not any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)), reason="JAX's CUDA plugin is not installed"
)

_SHARED_KB = {"8.0": 163, "9.0": 227, "10.0": 227}  # that a block may ask for. The smaller cards have 99


def described_cards(capability="9.0", count=1):
    """So many devices of one host. Apart from their shared memory, all have about the sizes and rates of an H100."""
    major, minor = capability.split(".")
    shared = 1024 * _SHARED_KB.get(capability, 99)
    features = "feature_extension: ACCELERATED_FEATURES" if int(major) >= 9 else ""
    facts = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 2,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 3 * 10**12,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
    }
    card = " ".join(f"{name}: {value}" for name, value in facts.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA, compute capability {capability}" '
        f"dnn_version_info {{ major: 9 minor: 12 }} gpu_device_info {{ {card} }}"
    )
    jax.devices()  # which loads the plugin
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices
