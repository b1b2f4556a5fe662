"""The GPU benchmark, at a tiny size."""

import importlib
import sys
import zipfile
from importlib.metadata import version

import jax
import numpy as np
import pytest

import jaxllm
from benchmarks.gpu import costs, results, run, wheels
from benchmarks.gpu.plan import speed_parts
from benchmarks.gpu.shapes import LARGE, Work
from benchmarks.gpu.summary import summary
from benchmarks.gpu.weights import random_llm
from jaxllm.cli.checks.parts import Row, Task
from jaxllm.cli.checks.report import Report
from jaxllm.cli.checks.tiny import TINY, write_tiny
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.models.registry import build_model
from jaxllm.weights.declared import declared_tensors
from tests.configs import config_of

LLAMA_MATRICES = 8_030_261_248 - 2 * 128256 * 4096 - 65 * 4096  # its parameters, less its tables and norms


def test_a_run_goes_on_from_its_results_and_a_crash_costs_one_row(tmp_path, capsys, monkeypatch):
    def with_a_crash(*arguments):
        crash = Task("speed/mixture/int4/prefill/auto", "tests.cli.faults:segfault")
        return [[crash if task.name == crash.name else task for task in part] for part in speed_parts(*arguments)]

    monkeypatch.setattr(run, "speed_parts", with_a_crash)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    earlier, done = results.Results(tmp_path), Row("speed/mixture/int4/decode-1/auto", figures={"tokens_per_second": 7})
    earlier.add(Row("ceilings", figures={"bytes_per_second": 1e10, "operations_per_second": 1e11}))
    earlier.add(done)
    picked = done.name, "speed/mixture/int4/*prefill/auto", "speed/mixture/int4/long-decode/auto", "profile/mix*/int4"
    beside = "speed/llama/bfloat16/decode-1/xla", "speed/llama/bfloat16/decode-1/transformers", "kernel/*/portable"
    flags = "--small", f"--out={tmp_path}", "--only"
    assert run.main([*flags, *picked, *beside]) == 1

    rows = results.read(tmp_path / results.NAME).rows
    assert done in rows and [row.status for row in rows[3:]] == [*["ok"] * 3, "failed", *["ok"] * 4]
    capsys.readouterr()
    assert run.main(["--summary", str(tmp_path / results.NAME)]) == 1
    text = capsys.readouterr().out
    assert text == (tmp_path / "summary.md").read_text() and "crashed: Segmentation fault" in text
    assert text.count("% of bandwidth") == text.count("% of matmul rate") == 1 and text.startswith("**Only 9 of ")
    assert "60%: m" not in text  # tiny models have no targets
    with zipfile.ZipFile(tmp_path / "profiles.zip") as archive:
        assert "plugins/profile/mixture-int4-prefill/card.xplane.pb" in archive.namelist()

    monkeypatch.setattr(run, "_start", lambda *_: rows[2].figures)
    assert run.main([*flags, done.name, "--again", "--seconds=1e-9"]) == 1
    assert "Time ran out with 1 rows left" in capsys.readouterr().out
    assert results.read(tmp_path / results.NAME).rows == [row for row in rows if row != done]
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    assert results.Results(tmp_path).changes() == ["XLA_CLIENT_MEM_FRACTION"]


@pytest.mark.slow
def test_the_twin_the_peer_and_what_is_refused(tmp_path):
    flags = ["--small", f"--out={tmp_path}", "--only"]
    assert run.main([*flags, "speed/*/bfloat16/decode-16", "speed/bloom/*/long-*/auto", "model/bloom"]) == 0
    report = results.read(tmp_path / results.NAME)
    assert all(row.status == "ok" for row in report.rows) and sum("/decode-16/" in r.name for r in report.rows) == 9
    with pytest.raises(SystemExit, match="names no row"):
        run.main([*flags, "speed/gpt"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        run.main(flags[1:2])
    (tmp_path / results.NAME).write_text((tmp_path / results.NAME).read_text().replace('"kind": "cpu"', '"kind": "L4"'))
    with pytest.raises(SystemExit, match="has results of a L4"):
        run.main(flags[:2])


def test_a_file_that_is_not_results_is_left_alone(tmp_path):
    (tmp_path / results.NAME).write_text("[1]")
    with pytest.raises(SystemExit, match="cannot read results"):
        run.main(["--small", f"--out={tmp_path}"])
    assert (tmp_path / results.NAME).read_text() == "[1]"


def test_each_row_is_planned_once(tmp_path):
    names = [task.name for part in speed_parts("large", "cuda", tmp_path) for task in part]
    assert len(set(names)) == len(names) and names[0] == "speed/llama/bfloat16/decode-1/auto"
    assert sum(name.endswith("/auto") for name in names) == sum(name.endswith("/xla") for name in names) == 3 * 3 * 6


def test_shares_are_of_the_ceilings_and_meet_or_miss_their_targets():
    figures = {
        "ceilings": {"bytes_per_second": 200, "operations_per_second": 1000},
        "speed/llama/int4/decode-1/auto": {"tokens_per_second": 7, "bytes_per_second": 140},
        "speed/llama/int4/decode-1/xla": {"tokens_per_second": 1, "bytes_per_second": 20},
        "speed/llama/int4/prefill/auto": {"tokens_per_second": 9, "operations_per_second": 590},
    }
    lines = summary(Report(True, {}, {}, [Row(name, figures=own) for name, own in figures.items()])).splitlines()
    decode, prefill = ([cell.strip() for cell in line.split("|")[4:8]] for line in lines[-2:])
    assert decode == ["7.0", "70% of bandwidth", "65%: met", "1.0 (10%)"]
    assert prefill == ["9.0", "59% of matmul rate", "60%: missed", ""]


@pytest.mark.parametrize(
    ("model", "published"), [("llama", 8_030_261_248), ("bloom", 7_069_016_064), ("mixture", 30_532_122_624)]
)
def test_the_shapes_have_the_published_counts_of_parameters(model, published):
    tensors = declared_tensors(build_model(config_of(LARGE[model])))
    assert sum(np.prod(tensor.shape) for tensor in tensors.values()) == published


def test_costs_count_what_is_read_and_multiplied():
    llama, head = costs.footprint(config_of(LARGE["llama"]), None), 128256 * 4096
    assert costs.step_bytes(llama, Work(2, 999, 1)) == 2 * (LLAMA_MATRICES + head) + 4 * 65 * 4096 + 2000 * (128 << 10)
    assert costs.prompt_operations(llama, 3) == 2 * (3 * LLAMA_MATRICES + head) + (1 + 2 + 3) * 32 * 4 * 4096
    mixture = costs.footprint(config_of(LARGE["mixture"]), None)
    active = 3.35e9 - 151936 * 2048  # of the "A3B", one table is read a row at a time
    assert costs.step_bytes(mixture, Work(1, 1, 1)) == pytest.approx(2 * active, rel=0.01)
    assert 2 * 29e9 < costs.step_bytes(mixture, Work(64, 1, 1)) < 2 * 30.5e9


@pytest.mark.parametrize("kernels", ["xla", pytest.param("native", marks=pytest.mark.slow)])
def test_random_weights_are_laid_out_as_the_loader_would(tmp_path, kernels):
    write_tiny(tmp_path, "mixture")
    options = {"quantize": "int4", "kernels": kernels, "kv_cache_tokens": 64}
    with jaxllm.LLM(tmp_path, mesh="1x1", **options) as real, random_llm(TINY["mixture"], **options) as quick:
        real, quick = (jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding), m._runner.params) for m in (real, quick))
    assert real == quick


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_streams_choose_as_many_experts_as_are_counted(monkeypatch, quantize):
    counts, route = [], NativeKernels.route

    def counted(self, *arguments):
        chosen, weights = route(self, *arguments)
        jax.debug.callback(lambda chosen: counts.append(len(np.unique(chosen))), chosen)
        return chosen, weights

    monkeypatch.setattr(NativeKernels, "route", counted)
    narrow = {"hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 32, "vocab_size": 8192}
    with random_llm(LARGE["mixture"] | narrow, quantize=quantize, max_context=256) as llm:
        llm.generate([[token] for token in range(16)], max_tokens=32, temperature=0, ignore_eos=True)
        assert np.mean(counts) == pytest.approx(llm.config.mixture.chosen_by(16), rel=0.05)


def test_the_wheels_are_the_dependencies_that_a_machine_may_lack():
    pins = wheels.needed(["pydantic>=2", "jax", "gguf", "rich; python_version < '3'"], without=["Tqdm"])
    names = {pin.partition("==")[0] for pin in pins}
    assert f"pydantic-core=={version('pydantic-core')}" in pins and not names & {"jax", "numpy", "tqdm", "rich"}


def test_wheels_give_only_what_the_machine_lacks(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "sent-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lacking.py", "origin = 'sent'")
        wheel.writestr("present.py", "origin = 'sent'")
    (tmp_path / "present.py").write_text("origin = 'machine'")
    monkeypatch.syspath_prepend(tmp_path)
    with wheels.in_reach(tmp_path):
        assert [importlib.import_module(name).origin for name in ("lacking", "present")] == ["sent", "machine"]
    del sys.modules["lacking"], sys.modules["present"]
