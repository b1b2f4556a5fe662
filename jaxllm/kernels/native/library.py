"""Loads the compiled library, and decides how it runs on this machine. Imports no JAX."""

import ctypes
import functools
import logging
import os
import platform
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import usable_cores

# In the order of kernels.h.
FORMAT_CODES = ("float32", "bfloat16", "float16", "int8", "int4", "mxfp4", "int4_symmetric", "int4_offset")
PATH_VARIABLE = "JAXLLM_CPU_PATH"
PATHS = ("avx512vnni", "avx512", "avx2", "neon", "portable")  # the fastest first
# In the order of check.cc.
CHECKED = (
    *(f"{format} product" for format in FORMAT_CODES),
    *("attention", "attention with a bfloat16 cache", "attention with an int8 cache"),
    *("sampler", "quantizer", "gate or norm", "mixture of experts", "adapter"),
)

log = logging.getLogger(__name__)


class NotBuilt(Exception):
    """The library is missing or will not load."""


@functools.cache
def load() -> ctypes.CDLL:
    spec = find_spec("jaxllm.kernels.native._library")
    if spec is None:
        raise NotBuilt("the native CPU kernels were not built")
    try:
        return ctypes.CDLL(spec.origin)
    except OSError as error:
        raise NotBuilt(f"the native CPU kernels do not load ({error})") from error


def runnable_paths() -> list[str]:
    return [path for path in PATHS if load().jaxllm_can_run(path.encode())]


def chosen_path() -> str:
    """The fastest that this processor runs, and that passes its check."""
    runnable = runnable_paths()
    if not (path := os.environ.get(PATH_VARIABLE)):
        return next(path for path in runnable if _passes(path))
    if path not in runnable:
        raise InvalidArgument(f"{PATH_VARIABLE} is {path!r}, but this processor runs only {', '.join(runnable)}")
    if not _passes(path):
        raise InvalidArgument(f"{PATH_VARIABLE} is {path!r}, whose kernels give wrong results here; unset it")
    return path


def exercise(path: str, kernel: int) -> np.ndarray:
    """What one of the CHECKED kernels makes of some fixed inputs."""
    results = np.zeros(8192, np.float32)
    return results[: load().jaxllm_exercise(path.encode(), kernel, results.ctypes)]


def disagreement(results: Callable[[int], np.ndarray]) -> str | None:
    """The first kernel whose results are not the portable path's. Each path has its own way to round to bytes."""
    for kernel, name in enumerate(CHECKED):
        expected, tolerance = exercise("portable", kernel), 0.02 if name.startswith(("int", "mxfp4")) else 1e-4
        if not (abs(results(kernel) - expected) <= tolerance * abs(expected).max()).all():
            return name
    return None


@functools.cache
def _passes(path: str) -> bool:
    """A compiler, an emulator or a virtual machine may get an instruction wrong."""
    if path != "portable" and (wrong := disagreement(functools.partial(exercise, path))):
        log.warning("the %s kernels are not used, since their %s disagrees with the portable one", path, wrong)
        return False
    return True


def arithmetic() -> str:
    """What the last bits of a result depend on. The C library's logarithm picks its code by the processor."""
    return repr((chosen_path(), runnable_paths(), platform.libc_ver(), platform.mac_ver(), platform.machine()))


def encoder(block_bytes: int) -> Callable[[str, np.ndarray, np.ndarray], np.ndarray]:
    """The native twin of the quantizer's search. Its arrays are contiguous float32."""
    path, threads = chosen_path().encode(), usable_cores()

    def encode(format: str, groups: np.ndarray, trials: np.ndarray) -> np.ndarray:
        blocks = np.empty((len(groups), block_bytes), np.uint8)
        arrays = groups.ctypes, trials.ctypes, blocks.ctypes
        load().jaxllm_encode(path, FORMAT_CODES.index(format), *arrays, len(groups), len(trials), threads)
        return blocks

    return encode
