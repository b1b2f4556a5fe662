import errno
import os

import numpy as np
import pytest

from jaxllm.base.options import Options
from jaxllm.engine.calls import run_all
from jaxllm.engine.engine import Engine
from jaxllm.engine.sampling import Sampling
from jaxllm.runner.build import Lent, build_runner
from jaxllm.runner.opening import open_model
from jaxllm.weights.kept import KeptSlices
from jaxllm.weights.tensors import SavedTensors

SHAPES = [((3, 100), np.dtype(np.float32))]  # 1,200 bytes


def make(kept, key):
    def fill(stacks):
        stacks[0][1] = np.arange(100)

    arrays = kept.make(key, SHAPES, fill)
    kept.wait()
    return arrays


def test_what_was_made_is_found_under_its_own_identity_and_key(tmp_path):
    expected = np.arange(100) * np.array([[0], [1], [0]])
    assert (make(KeptSlices(tmp_path, 10**6, "x"), "a")[0] == expected).all()
    assert (KeptSlices(tmp_path, 10**6, "x").find("a", SHAPES)[0] == expected).all()
    assert not KeptSlices(tmp_path, 10**6, "y").find("a", SHAPES) and not KeptSlices(tmp_path, 10**6, "x").find(
        "b", SHAPES
    )


def test_the_least_recently_used_make_room(tmp_path):
    kept = KeptSlices(tmp_path, 2500)
    make(kept, "a"), (mapped := make(kept, "b"))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    kept.find("a", SHAPES), make(kept, "c")
    assert [bool(kept.find(key, SHAPES)) for key in "abc"] == [True, False, True] and mapped[0][1, 99] == 99
    assert make(KeptSlices(tmp_path, 1000), "d") is None and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("size", [0, 400, 1199])
def test_a_file_that_was_cut_short_is_not_used(tmp_path, size):
    make(kept := KeptSlices(tmp_path, 10**6), "a")
    os.truncate(next(tmp_path.iterdir()), size)
    assert kept.find("a", SHAPES) is None


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    assert make(KeptSlices(tmp_path, 10**6), "a") is None
    assert list(tmp_path.iterdir()) == [] and "No space left" in caplog.text


CASES = [{"mesh": "2x2", "quantize": "int4"}, {"mesh": "1x1", "kernels": "xla"}, {"mesh": "2x2", "quantize": "int8"}]


def test_a_second_load_reads_no_weight_and_gives_the_same_scores(tiny_llama, tmp_path, monkeypatch):
    def scores(options, lent, copied=False):
        opened = open_model(Options(tiny_llama, kv_cache_tokens=64, max_step_tokens=1, **options))
        engine = Engine(build_runner(opened, True, lent), opened.intake(None, 64))
        if copied:
            engine.runner.take_weights_in()
        engine.start()
        (chunks,) = run_all(engine, [engine.intake.generation([5, 6, 7], Sampling(max_tokens=8, logprobs=3, seed=1))])
        engine.close()
        return [chunk.top_logprobs for chunk in chunks]

    kept = KeptSlices(tmp_path, 10**9, "tiny")
    lent = Lent(None, 10**9, kept)
    expected = [scores(options, None) for options in CASES]
    assert [scores(options, lent) for options in CASES] == expected
    kept.wait()
    monkeypatch.delattr(SavedTensors, "read")
    assert [scores(options, lent, copied=True) for options in CASES] == expected
