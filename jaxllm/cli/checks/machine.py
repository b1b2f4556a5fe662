"""What a bug report says of the machine. Only `devices` starts JAX, so the rest is known even if JAX crashes."""

import contextlib
import os
import platform
import re
import subprocess
from importlib import metadata
from typing import Any

from jaxllm.base.host import host_memory, usable_cores
from jaxllm.base.version import VERSION

_PACKAGES = re.compile(r"jax|jaxlib|jax-.*-(plugin|pjrt)|libtpu|flax|numpy|nvidia-(cuda-(runtime|nvcc)|cudnn|nccl).*")
_SETTINGS = ("XLA_", "JAX_", "JAXLLM_CPU_PATH", "CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "LIBTPU_INIT_ARGS")


def versions() -> dict[str, str]:
    found = {
        re.sub("[_.]", "-", each.name or "").lower(): each.version for each in list(metadata.distributions())[::-1]
    }
    return {
        "jaxllm": VERSION,
        **{name: found[name] for name in sorted(found) if _PACKAGES.fullmatch(name)},
        **({"NVIDIA driver": driver[0]} if (driver := nvidia_smi("driver_version")) else {}),
        "Python": platform.python_version(),
        "OS": platform.platform(),
    }


def settings() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)}


def nvidia_smi(field: str) -> list[str]:
    """Of each card."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    return []


def devices(kernels: str) -> dict[str, Any]:
    import jax

    from jaxllm.kernels.select import select_kernels

    first, cpu = jax.local_devices()[0], jax.default_backend() == "cpu"
    if cpu and not os.environ.get("JAX_PLATFORMS") and (cards := nvidia_smi("name")):
        detail = f"JAX cannot see the {cards[0]}; install jaxllm[cuda12], or set JAX_PLATFORMS=cpu to check the CPU"
        return {"status": "failed", "detail": detail}
    chosen = select_kernels(kernels, first.platform, None, 1)
    return {
        "platform": first.platform,
        "kind": first.device_kind,
        "count": 1 if cpu else jax.local_device_count(),
        "compute_capability": getattr(first, "compute_capability", None),
        "runtime": None if cpu else " ".join(first.client.platform_version.split()),
        "memory": (first.memory_stats() or {}).get("bytes_limit") or host_memory(),
        "cores": usable_cores(),
        "kernels": chosen.name,
        "instructions": getattr(chosen, "path", None),
    }
