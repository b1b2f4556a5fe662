"""The command, on CPUs that pass for cards. Matmuls fail their check in process 1, and are wrong unnoticed in 0."""

import sys

import jax

from jaxllm.cli.main import main
from jaxllm.kernels.pallas import check, kernels
from jaxllm.mesh import devices
from jaxllm.runner import build


def fault(case, platform):
    return "failed" if isinstance(case, check.LinearCase) and jax.process_index() else None


if __name__ == "__main__":
    devices.memory_stats = lambda device: {"bytes_limit": 10**9, "bytes_in_use": 0}
    build.select_kernels = lambda *_: kernels.PallasKernels("cpu", checked=True)
    kernels.fault, kernels.fused_linear = fault, lambda *inputs, **_: -kernels.XlaKernels("cpu").linear(*inputs)
    main(sys.argv[1:])
