"""Chooses the kernel set for a platform."""

import functools
import logging

import jax

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import usable_cores
from jaxllm.kernels.interface import Kernels
from jaxllm.kernels.native import library
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.pallas.kernels import PallasKernels
from jaxllm.kernels.xla import XlaKernels

NAMES = ("auto", "xla", "native", "pallas")
_REBUILD = "install a C++ compiler (g++ or clang++), then reinstall jaxllm with pip's --no-cache-dir --force-reinstall"


def select_kernels(name: str, platform: str, threads: int | None, local_devices: int) -> Kernels:
    """`threads` is for the whole process, and is divided among its `local_devices`."""
    if name not in NAMES:
        raise InvalidArgument(f"kernels must be one of {', '.join(NAMES)}; got {name!r}")
    if name == "native" and platform != "cpu":
        raise InvalidArgument(f"kernels='native' runs on CPUs, but the devices are {platform}; use kernels='auto'")
    if name in ("auto", "native") and platform == "cpu":
        try:
            return NativeKernels(library.chosen_path(), max((threads or usable_cores()) // local_devices, 1))
        except library.NotBuilt as error:
            if name == "native":
                raise InvalidArgument(f"kernels='native' cannot run, as {error}: {_REBUILD}") from error
            _warn_once(f"Running on the slow path, as {error}. To fix that, {_REBUILD}.")
    if name == "pallas" and platform not in ("cpu", "gpu"):
        raise InvalidArgument(f"kernels='pallas' is for GPUs, but the devices are {platform}; use kernels='auto'")
    if name == "pallas" or (name == "auto" and platform == "gpu"):
        if platform == "cpu" or not (reason := _unfit_card()):
            return PallasKernels(platform, checked=name == "auto")
        _warn_once(f"Running without the fused GPU kernels, as {reason}.")
    return XlaKernels(platform)


def _unfit_card() -> str | None:
    """Mosaic's compiler ends the process on a card that it does not serve, so no later check could tell."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "9.0"))  # with no card, as Mosaic assumes
    major = capability.partition(".")[0]
    if not major.isdecimal() or int(major) < 8:  # AMD's cards give a name
        return f"they need an NVIDIA card of compute capability 8.0 or more, and this one is {capability}"
    if int(major) == 8 and jax.__version_info__ < (0, 11):
        return (
            f"compute capability {capability} needs JAX 0.11 or later (and Python 3.12), and this is {jax.__version__}"
        )
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
