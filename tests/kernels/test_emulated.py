"""The instruction sets that this processor may lack: NEON under qemu, and AVX-512 with its instructions written out."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from jaxllm.engine.step import ROW, SAMPLE
from jaxllm.kernels import kv_formats
from jaxllm.kernels.blocks import BLOCK_BYTES, quantize
from jaxllm.kernels.native import library
from jaxllm.kernels.native.kernels import NativeKernels
from tests.kernels import cases

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "jaxllm/kernels/native/src"
TARGETS = {  # the symbol, the compiler and the emulator
    "neon": ("kNeon", ["aarch64-linux-gnu-g++", "-Og", "-static"], ["qemu-aarch64"]),
    "avx512": ("kAvx512", ["g++", "-Og", f"-I{HERE / 'emulated'}"], []),
    "avx512vnni": ("kAvx512Vnni", ["g++", "-Og", f"-I{HERE / 'emulated'}"], []),
}


@dataclass(frozen=True)
class Emulated(NativeKernels):
    """Each call is a run of the driver."""

    command: tuple = ()

    def run(self, name, sizes, out, *arrays):
        data = b"".join(array.nbytes.to_bytes(8, "little") + array.tobytes() for array in (out, *arrays))
        words = [*self.command, name, *(str(int(size)) for size in sizes)]
        result = subprocess.run(words, input=data, capture_output=True, check=True).stdout
        return np.frombuffer(result, out.dtype, out.size).reshape(out.shape), result[out.nbytes :]

    def matrix(self, weight):
        return library.FORMAT_CODES.index(weight.layout.format.name), weight.layout.rows, weight.layout.columns

    def linear(self, x, weight, layer, live):
        out = np.zeros((len(x), weight.layout.rows), np.float32)
        return self.run("linear", (*self.matrix(weight), live), out, weight.parts[0][layer], x)[0]

    def take(self, weight, layer, ids):
        out = np.zeros(weight.layout.columns, np.float32)
        return np.stack([self.run("take", (*self.matrix(weight), i), out, weight.parts[0][layer])[0] for i in ids])

    def attention(self, q, k, v, cache, layer, batch, rotation, scoring):
        rotation = np.zeros((0, 2, 0)) if rotation is None else rotation
        format = library.FORMAT_CODES.index(kv_formats.format_of(cache))
        sizes = format, *batch.page_tables.shape, q.shape[1], *k.shape[1:], rotation.shape[2]
        scores = scoring.slopes, np.zeros(0) if scoring.sinks is None else scoring.sinks, np.float32(scoring.cap)
        arrays = q, k, v, rotation, *scores, batch.starts, batch.positions, batch.page_tables, cache[layer]
        out, stored = self.run("attention", (*sizes, scoring.window), np.zeros_like(q), *arrays)
        cache[layer].flat = np.frombuffer(stored, cache.dtype)
        return out, cache


@pytest.fixture(scope="module", params=TARGETS)
def kernels(request, tmp_path_factory):
    symbol, compiler, emulator = TARGETS[request.param]
    tools = compiler[:1] + emulator
    if platform.machine() != "x86_64" or not SOURCES.is_dir() or not all(map(shutil.which, tools)):
        pytest.skip(f"needs the sources, an x86-64 machine and {' and '.join(tools)}")
    if request.param in library.runnable_paths():
        pytest.skip("test_kernel_sets.py runs it on the processor itself")
    driver = tmp_path_factory.mktemp("driver") / request.param
    flags = ["-std=c++17", "-ffp-contract=off", "-pthread", "-w", f'-DSOURCE="{request.param}.cc"', f"-DPATH={symbol}"]
    subprocess.run([*compiler, *flags, f"-I{SOURCES}", HERE / "emulated/driver.cc", "-o", driver], check=True)
    return Emulated(request.param, 2, command=(*emulator, driver))


def unjitted(function):
    return function


@pytest.mark.parametrize("format", cases.FORMATS)
def test_linear_and_take(kernels, format):
    for shape in cases.LINEAR_SHAPES:
        cases.check_linear(kernels, format, *shape, jit=unjitted)


@pytest.mark.parametrize(
    "options", cases.ATTENTION_OPTIONS + cases.KV_OPTIONS, ids=lambda options: str(options["head_dim"])
)
def test_attention(kernels, options):
    cases.check_attention(kernels, **options, jit=unjitted)


def test_it_passes_the_check_before_its_first_use(kernels):
    def results(kernel):
        return kernels.run("exercise", [kernel], np.zeros_like(library.exercise("portable", kernel)))[0]

    assert library.disagreement(results) is None


def test_a_group_with_an_outlier_keeps_its_small_values(kernels):
    cases.check_outliers(kernels, jit=unjitted)


@pytest.mark.parametrize("format", ["float16", "bfloat16", "int8"])
def test_a_value_that_does_not_fit(kernels, format):
    cases.check_a_value_that_does_not_fit(kernels, format, jit=unjitted)


@pytest.mark.parametrize("format", BLOCK_BYTES)
def test_the_quantizer_gives_the_same_bytes(kernels, format, monkeypatch):
    def encode(format, groups, trials):
        sizes = library.FORMAT_CODES.index(format), len(groups), len(trials)
        return kernels.run("encode", sizes, np.zeros((len(groups), BLOCK_BYTES[format]), np.uint8), groups, trials)[0]

    weight = np.random.default_rng(0).standard_t(4, (37, 96)).astype(np.float32)
    expected = quantize(weight, format)
    monkeypatch.setattr(library, "encoder", lambda block_bytes: encode)
    np.testing.assert_array_equal(quantize(weight, format), expected)


def test_the_sampler_draws_the_same_tokens(kernels):
    rng, count = np.random.default_rng(0), 64
    logits, rows = rng.normal(0, 3, (count, 1000)).astype(np.float32), np.zeros(count, ROW)
    choices = {"temperature": [0, 0.7, 1], "top_k": [0, 5], "top_p": [0.8, 1], "logprobs": [3], "target": [-1]}
    for name, values in (choices | {"seed_low": range(999), "mask": range(3)}).items():
        rows[name] = rng.choice(values, count)
    table, positions = rows.view(np.int32).reshape(count, -1), np.arange(count, dtype=np.int32)
    adjustments, offsets = np.zeros((1, 4), np.int32), np.zeros(count + 1, np.int32)
    masks = rng.choice(np.array([0, -1, 0x12345678], np.int32), (2, 32))
    arguments = logits, table, positions, adjustments, offsets, masks, count
    expected = np.asarray(NativeKernels("portable", 1).sample(*arguments, width=SAMPLE.itemsize // 4)).view(SAMPLE)[
        :, 0
    ]
    found, _ = kernels.run(
        "sample", (1000, count), np.zeros(count, SAMPLE), logits, rows, adjustments, positions, offsets, masks
    )
    np.testing.assert_array_equal(found["token"], expected["token"])
    np.testing.assert_allclose(found["top_logprobs"], expected["top_logprobs"], atol=1e-5)
