"""Loads the compiled library, and decides how it runs on this machine. Imports no JAX."""

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.host import usable_cores

FORMAT_CODES = ("float32", "bfloat16", "float16", "int8", "int4")  # in the order of kernels.h
PATH_VARIABLE = "JAXLLM_CPU_PATH"
PATHS = ("avx512vnni", "avx512", "avx2", "neon", "portable")  # the fastest first
UNPROVEN_PATHS = ("avx512vnni",)  # tested with stand-ins for its instructions, never on a processor: opt-in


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
    runnable = runnable_paths()
    path = os.environ.get(PATH_VARIABLE) or next(path for path in runnable if path not in UNPROVEN_PATHS)
    if path not in runnable:
        raise InvalidArgument(f"{PATH_VARIABLE} is {path!r}, but this processor runs only {', '.join(runnable)}")
    return path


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
