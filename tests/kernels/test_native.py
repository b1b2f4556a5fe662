"""How the native library behaves as a guest: its threads, its absence, and results that depend on neither."""

import functools
import os
import time

import jax
import numpy as np
import psutil
import pytest

import jaxllm
from jaxllm.kernels import select
from jaxllm.kernels.native import library
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.xla import XlaKernels
from tests.kernels import cases


@pytest.mark.parametrize("format", cases.FORMATS)
def test_a_row_is_the_same_with_any_threads_and_any_neighbours(format):
    rng, path = np.random.default_rng(0), library.chosen_path()
    matrix, _ = cases.stack(NativeKernels(path, 1), format, rng.normal(size=(1, 100, 200)).astype(np.float32))
    x = rng.normal(size=(90, 200)).astype(np.float32)
    x[::3, 40] *= 30
    alone, linear = jax.jit(NativeKernels(path, 1).linear), jax.jit(NativeKernels(path, 3).linear)
    for live in (2, 3, 5, 20, 47, 48, 90):  # each of which takes another way through the kernel
        np.testing.assert_array_equal(linear(x, matrix, 0, live)[live - 1], alone(x[live - 1 : live], matrix, 0, 1)[0])


@pytest.mark.parametrize("format", ["float32", "int8"])
def test_attention_is_the_same_with_any_threads_and_any_chunks(format):
    path = library.chosen_path()
    outputs = [
        cases.Conversation(NativeKernels(path, threads), (600,), 4, 2, 16, format).run(steps, bucket=600)[0]
        for threads, steps in [(1, [(600,)]), (3, [(301,), (298,), (1,)])]
    ]
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_the_cache_is_rounded_as_the_twin_rounds_it(format):
    """Rounding in another way would put them as far from each other as from the exact result."""
    native, twin = (
        cases.Conversation(kernels, (40,), 2, 1, 48, format)
        for kernels in (NativeKernels(library.chosen_path(), 1), XlaKernels("cpu"))
    )
    (found,), (expected,) = native.run([(40,)], bucket=40), twin.run([(40,)], bucket=40)
    assert (found - expected).std() < (expected - twin.expected(0)).std() / 20


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_idle_threads_sleep():
    kernels, before = NativeKernels(library.chosen_path(), 11), set(os.listdir("/proc/self/task"))
    matrix, _ = cases.stack(kernels, "int8", np.ones((1, 640, 64), np.float32))
    jax.jit(kernels.linear)(np.ones((1, 64), np.float32), matrix, 0, 1).block_until_ready()
    workers = [psutil.Process(int(thread)) for thread in set(os.listdir("/proc/self/task")) - before]
    assert len(workers) >= 10
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):  # until the test's own timeout
        time.sleep(0.05)


def test_the_fastest_path_is_chosen_unless_it_fails_its_check(monkeypatch, caplog):
    monkeypatch.delenv(library.PATH_VARIABLE, raising=False)
    best, *others = library.runnable_paths()
    assert library.chosen_path() == best
    assert all(len(library.exercise(best, kernel)) for kernel in range(len(library.CHECKED)))
    assert not len(library.exercise(best, len(library.CHECKED)))
    if not others:
        pytest.skip("this processor runs only the portable path")
    exercise = library.exercise

    def one_lane_is_wrong(path, kernel):
        results = exercise(path, kernel)
        results[5::16] *= 1.2 if path == best and library.CHECKED[kernel] == "int8 product" else 1
        return results

    monkeypatch.setattr(library, "exercise", one_lane_is_wrong)
    monkeypatch.setattr(library, "_passes", functools.cache(library._passes.__wrapped__))
    assert [library.chosen_path(), library.chosen_path()] == [others[0]] * 2
    assert caplog.text.count(f"the {best} kernels are not used, since their int8 product disagrees") == 1
    monkeypatch.setenv(library.PATH_VARIABLE, best)
    with pytest.raises(jaxllm.InvalidArgument, match="wrong results"):
        library.chosen_path()


def test_threads_divide_among_devices():
    assert [select.select_kernels("auto", "cpu", 8, devices).threads for devices in (1, 3, 16)] == [8, 2, 1]


def test_without_the_library_the_slow_path_runs_and_says_so_once(tiny_llama, llm, monkeypatch, caplog):
    def missing():
        raise library.NotBuilt("the native CPU kernels were not built")

    expected = llm.generate([5, 6, 7], max_tokens=4, temperature=0).token_ids
    monkeypatch.setattr(library, "load", missing)
    select._warn_once.cache_clear()
    select.select_kernels("auto", "cpu", None, 1)
    with jaxllm.LLM(tiny_llama, dtype="float32") as slow:
        assert slow.generate([5, 6, 7], max_tokens=4, temperature=0).token_ids == expected
    assert caplog.text.count("slow path") == 1 and "C++ compiler" in caplog.text
    with pytest.raises(jaxllm.InvalidArgument, match="not built"):
        jaxllm.LLM(tiny_llama, kernels="native")
