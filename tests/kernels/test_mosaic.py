"""The fused kernels as Mosaic GPU compiles them for a card. Their PTX runs in an emulator."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.pallas import attention, linear
from jaxllm.kernels.pallas.check import TOLERANCES, AttentionCase, GroupedCase, LinearCase
from jaxllm.kernels.pallas.warps import warps_for
from tests.cards import described_cards, needs_cuda_compiler
from tests.kernels import ptx

pytestmark = needs_cuda_compiler


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def compile_for_the_card(launch, inputs):
    (card,) = described_cards(os.environ.get("TEST_CARD", "9.0"))  # Mosaic keeps to the first that a process names
    sharding = NamedSharding(Mesh([card], "x"), PartitionSpec())
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs]
    with jax.default_device(card):  # Mosaic asks it which instructions there are
        jax.jit(launch).lower(*shapes).compile()


def parameter_order(passes):
    """Which of the launch's arrays each parameter of the kernel is, as the host's code in Mosaic's log has it."""
    *_, call = re.finditer(r"gpu.launch_func .*args\((.*?)\)", passes)
    host = passes[passes.rindex(".func @", 0, call.start()) : call.start()]
    pointers = [re.search(rf"{name} = llvm.load (%\w+)", host)[1] for name in re.findall(r"%\w+", call[1])]
    found = [re.search(rf"{name} = llvm.getelementptr %\w+\[(\d+)\]", host) for name in pointers]
    return [int(index[1]) if index else 0 for index in found]


class Emulated:
    def __init__(self, folder):
        self.folder = folder

    def launch(self, kernel, name, grid, outputs, *inputs):
        def launch(*inputs):
            return warps_for(interpret=False).launch(kernel, f"{name}_{self.folder.name}", grid, outputs, *inputs)

        with ThreadPoolExecutor(1) as pool:  # this thread is tracing
            pool.submit(compile_for_the_card, launch, inputs).result()
        (file,) = self.folder.glob("*.ptx")
        code, order = file.read_text(), parameter_order(file.with_suffix(".mlir-passes.log").read_text())

        def run(*inputs):
            results = [np.full(output.shape, np.nan, output.dtype) for output in outputs]
            arrays = [*map(np.array, inputs), *results]
            ptx.Grid(grid, [arrays[index] for index in order]).run(code)
            return results

        return jax.pure_callback(run, list(outputs), *inputs)


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    for module in (attention, linear):
        monkeypatch.setattr(module, "warps_for", lambda interpret: Emulated(tmp_path))
    jax.clear_caches()
    yield
    jax.clear_caches()


CASES = [
    LinearCase(FORMATS["int4"], "bfloat16", 8),
    AttentionCase(8, 2, 128, "bfloat16", 16),
    *(slow(LinearCase(format, "bfloat16", tokens, 1024)) for format in FORMATS.values() for tokens in (8, 16, 64)),
    *(slow(LinearCase(FORMATS[name], "float32", 16, 75)) for name in ("float32", "bfloat16", "int8")),
    slow(GroupedCase(FORMATS["mxfp4"], "bfloat16", 16, 2880)),
    slow(GroupedCase(FORMATS["bfloat16"], "bfloat16", 64)),
    slow(AttentionCase(7, 1, 80, "bfloat16", 64, cap=30.0, sinks=True, kv_format="int8")),
    slow(AttentionCase(2, 2, 64, "float32", 16)),
    slow(AttentionCase(2, 1, 256, "bfloat16", 272)),
    slow(AttentionCase(71, 1, 64, "bfloat16", 16, kv_format="float32")),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_compiled_kernel_agrees_with_its_twin(emulated, case):
    assert case.error("cpu") <= TOLERANCES[case.dtype]


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "10.0", "12.0"])
def test_on_other_cards(capability, tmp_path):
    if capability.startswith("8") and jax.__version_info__ < (0, 11):
        pytest.skip("this JAX has no Mosaic GPU for the card")
    command = [sys.executable, "-m", "pytest", "-m", "not slow", "--basetemp", tmp_path, __file__]
    subprocess.run(command, env=os.environ | {"TEST_CARD": capability}, check=True)
