import json

import pytest
from click.testing import CliRunner

from jaxllm import InvalidArgument
from jaxllm.cli import measure
from jaxllm.cli.bench import command
from jaxllm.cli.status import command as status

SMALL = ["--max-step-tokens=4", "--prompt-tokens=6", "--output-tokens=4", "--concurrency=2", "--repeats=1"]


@pytest.fixture
def bench(tiny_llama, monkeypatch):
    monkeypatch.setattr(measure, "_PROBE_BYTES", 1 << 22)
    return lambda *flags: CliRunner().invoke(command, [str(tiny_llama), *SMALL, *flags], catch_exceptions=False).stdout


def test_the_figures_agree_with_each_other(bench):
    result = json.loads(bench("--json"))
    read = result["decode_tokens_per_second"] * result["weight_bytes_per_token"]
    assert result["decode_share_of_bandwidth"] == pytest.approx(read / result["memory_bytes_per_second"])
    load = result["load"]
    assert load["output_tokens_per_second"] == pytest.approx(4 * load["requests_per_second"])
    assert 0 < load["seconds"]["first_token"]["p50"] <= load["seconds"]["request"]["p99"]


def test_the_report_names_the_work(bench):
    report = bench("--kv-dtype=int8")
    assert "2 clients, 4 requests of 6 tokens in and 4 out" in report and "int8 KV cache" in report


def test_work_that_cannot_fit_is_refused(bench):
    with pytest.raises(InvalidArgument, match="exceed max_context"):
        bench("--max-context=8")


def test_a_server_is_measured_as_it_is(server, client):
    before = client._status().load.generated_tokens
    report = CliRunner().invoke(command, [f"--server={server.address}", *SMALL[1:]], catch_exceptions=False).stdout
    assert report.startswith("tiny on mesh 2x4") and "bandwidth" not in report
    assert "float32 KV cache" in report and "float32 KV cache" in CliRunner().invoke(status, [server.address]).output
    assert client._status().load.generated_tokens >= before + 4 * 4
