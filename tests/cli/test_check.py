"""jaxllm bench --check"""

import getpass
import json
import platform
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from jaxllm import InvalidArgument
from jaxllm.cli.bench import command
from jaxllm.cli.checks import kernels, machine, models, suite
from jaxllm.cli.checks.parts import Row, Task, run_parts
from jaxllm.cli.checks.privacy import scrub
from jaxllm.cli.checks.report import Report, markdown
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.pallas import check

CARDS = {"kernels": "pallas", "count": 4}


def fault(name, **fields):
    return Task(name, f"tests.cli.faults:{name}", **fields)


@pytest.fixture(scope="module")
def compare():
    yield models.compare
    models._cpu().close()
    models._cpu.cache_clear()


def test_a_crash_a_hang_and_an_error_each_cost_one_row():
    rows, pid = [], fault("pid")
    run_parts([[pid, pid, fault("segfault"), pid, fault("hang", seconds=0.2), fault("refuse"), pid]], rows.append)
    assert [row.status for row in rows] == ["ok", "ok", "failed", "ok", "failed", "failed", "ok"]
    pids = [row.figures["pid"] for row in rows if row.figures]
    assert pids[0] == pids[1] and len(set(pids)) == 3
    assert rows[2].detail.startswith("crashed: Segmentation fault") and "in segfault" in rows[2].detail
    assert rows[4].detail.startswith("did not end") and "in hang" in rows[4].detail
    assert rows[5].detail.startswith("ValueError: cannot read") and rows[5].warnings == ["a kernel gave way"]


def test_a_task_that_the_deadline_cuts_short_has_no_row():
    rows = []
    run_parts([[fault("hang"), fault("pid")], [fault("pid")]], rows.append, deadline=time.monotonic() + 0.2)
    assert rows == []


def test_a_hang_that_began_in_time_gets_its_row():
    rows = []
    run_parts([[fault("hang", seconds=0.6), fault("pid")]], rows.append, last_start=time.monotonic() + 0.5)
    assert [(row.name, row.status) for row in rows] == [("hang", "failed")]


def test_the_report_survives_a_crash_and_tells_nothing_private(monkeypatch):
    tasks = [fault("segfault"), fault("refuse"), next(suite.model_tasks(CARDS, "auto"))]
    monkeypatch.setattr(suite, "model_tasks", lambda *_: tasks)
    monkeypatch.setattr(suite, "CEILINGS", replace(suite.CEILINGS, arguments={"read_bytes": 1 << 22, "matrix": 64}))
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    monkeypatch.setenv("XLA_NOTES", f"--to={Path.home()}/mine/dump")
    result = CliRunner().invoke(command, ["--check", "--json"], standalone_mode=False, catch_exceptions=False)
    found = json.loads(result.stdout)
    report = Report(**found | {"rows": [Row(**row) for row in found["rows"]]})
    assert result.return_value == 1 and not report.passed
    assert {row.name for row in report.rows if row.status != "ok"} == {"segfault", "refuse"}
    assert 0 < report.figures("model/llama/bfloat16")["error"] < 5e-3
    text = markdown(report)
    assert "2 of" in text.splitlines()[0] and "a kernel gave way" in text and "### Failed: segfault" in text
    assert "native/portable" in text and "TFLOP/s" in text and "| jaxlib " in text and "--to=.../dump" in text
    assert not any(private in text + result.stdout for private in ("hf_sesame", f"{Path.home()}/", "mine/"))


def test_free_text_loses_names_addresses_and_folders(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "box7.lab.example")
    text = 'ada@box7 (10.1.2.3) read https://u:pw@host/x?sig=1 in "/data/ada/env/jax/_src/api.py": adapter int8/int4'
    assert scrub(text) == '<hidden>@<hidden> (<hidden>) read <hidden> in ".../jax/_src/api.py": adapter int8/int4'
    monkeypatch.syspath_prepend("/mnt/c/Users/Ada Lovelace/code")
    text = "/mnt/c/Users/Ada Lovelace/code/jaxllm/x.py:12 to [2001:db8::17]:1234 and node7.corp.example:80, of f32[2:4]"
    assert scrub(text) == ".../jaxllm/x.py:12 to <hidden> and <hidden>, of f32[2:4]"


def test_a_kernel_that_gave_way_fails_its_model(monkeypatch):
    monkeypatch.setattr(models, "gave_way", {"LinearCase(format=int4)"})
    monkeypatch.setattr(models, "_cpu", lambda: None)
    found = models.compare("llama", prompt_tokens=4, max_step_tokens=4)
    assert found["status"] == "failed" and "LinearCase(format=int4)" in found["detail"]


def test_a_card_that_jax_cannot_see_is_a_failure(monkeypatch):
    assert machine.devices("auto")["kernels"] == "native"
    monkeypatch.setattr(machine, "nvidia_smi", lambda field: ["NVIDIA L4"])
    monkeypatch.delenv("JAX_PLATFORMS")
    assert machine.devices("auto")["detail"].startswith("JAX cannot see the NVIDIA L4")


@pytest.mark.parametrize("words", [["org/model"], ["--mesh=1x2"], ["--no-tls"], ["--kernels=fast"]])
def test_what_has_no_effect_is_refused(words):
    with pytest.raises(InvalidArgument, match=r"no effect with --check|kernels must be"):
        CliRunner().invoke(command, ["--check", *words], catch_exceptions=False)


@pytest.mark.parametrize(("error", "passes"), [(1e-6, True), (0.1, False), (float("nan"), False)])
def test_every_case_for_a_card_is_judged_by_its_error(monkeypatch, error, passes):
    for case in (check.LinearCase, check.GroupedCase, check.AttentionCase):
        monkeypatch.setattr(case, "error", lambda self, platform: error)
    tasks = list(suite.kernel_tasks(CARDS, thorough=True))
    assert len({task.name for task in tasks}) == len(tasks)
    assert {"status" not in kernels.fused(**task.arguments) for task in tasks} == {passes}


@pytest.mark.slow
@pytest.mark.parametrize("task", list(suite.kernel_tasks(CARDS)), ids=lambda task: task.name)
def test_the_kernels_pass_in_the_interpreter(task):
    assert "error" in kernels.fused(**task.arguments)


@pytest.mark.slow
@pytest.mark.parametrize("task", list(suite.model_tasks(CARDS, "auto", thorough=True)), ids=lambda task: task.name)
def test_the_models_pass(compare, task):
    assert "error" in compare(**task.arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "most_tokens"), [("llama", 256), ("llama", 1), ("mixture", 256), ("mixture", 1)])
def test_a_wrong_kernel_fails_its_model_even_if_only_one_stream_meets_it(compare, monkeypatch, model, most_tokens):
    right = NativeKernels.normalize

    def wrong(self, x, *rest):
        return right(self, x, *rest) * (1.2 if len(x) <= most_tokens else 1)

    monkeypatch.setattr(NativeKernels, "normalize", wrong)
    assert compare(model)["status"] == "failed"


@pytest.mark.slow
def test_the_whole_command():
    done = subprocess.run([sys.executable, "-m", "jaxllm", "bench", "--check"], capture_output=True, text=True)
    assert done.returncode == 0 and " passed\n" in done.stdout and "mixture/int8" in done.stdout
