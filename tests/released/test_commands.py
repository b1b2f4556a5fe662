import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys

import click
import httpx
import pytest

import jaxllm
from jaxllm.cli.main import cli
from tests.released.record import RELEASED, missing_keys
from tests.serve.servers import counting_server

SAMPLES = {"INTEGER": "2", "FLOAT": "1.5", "TEXT": "a", "JSON": '{"1": 2}'}


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def subcommand(name):
    command = cli.get_command(click.Context(cli), name)
    assert command, f"jaxllm {name} is gone"
    return command


def documented_default(flag):
    if flag.show_default:
        return str(flag.default)
    return (found := re.search(r"\[default: (.*?)\]", flag.help or "")) and found[1]


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_flags(name):
    record = RELEASED["commands"][name]
    shared = [line for group in record.get("groups", []) for line in RELEASED["flag_groups"][group]]
    lines = [line for line in shared if re.match(r"[\w-]+", line)[0] not in record.get("without", [])]
    options = [flag for flag in subcommand(name).params if isinstance(flag, click.Option)]
    flags = {spelling: flag for flag in options for spelling in flag.opts + flag.secondary_opts}
    may_be_required = []
    for line in lines + record.get("flags", []):
        pattern = r"(\S+)(?: (?!required)([\w|]+)(\.\.\.)?)?( required)?(?: = (.+))?"
        spellings, value, repeats, required, default = re.fullmatch(pattern, line).groups()
        on, _, off = spellings.partition("/")
        assert on.split(",")[0] in flags, f"{on} is gone"
        flag = flags[on.split(",")[0]]
        assert set(on.split(",")) <= set(flag.opts) and (not off or off in flag.secondary_opts), line
        assert flag.is_flag == (not value) and flag.nargs == 1 and flag.multiple >= bool(repeats), line
        assert not default or documented_default(flag) == default, line
        for sample in SAMPLES.get(value, value).split("|") if value else []:
            flag.type.convert(sample, flag, None)
        may_be_required += [flag] if required else []
    assert [flag.name for flag in options if flag.required and flag not in may_be_required] == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_numbers_of_arguments(name):
    arguments = [one for one in subcommand(name).params if isinstance(one, click.Argument)]
    fewest, most = RELEASED["commands"][name]["arguments"]
    assert sum(one.required for one in arguments) <= fewest
    assert sum(float("inf") if one.nargs < 0 else one.nargs for one in arguments) >= most


def test_help_and_version(run):
    assert run("-h")[0] == run("--help")[0] == 0
    # click keeps the help flags of a command's first use, and another test may have run it without its group.
    assert python("-m", "jaxllm", "serve", "-h").returncode == 0
    status, printed = run("--version")
    assert status == 0 and jaxllm.__version__ in printed.out


def test_the_console_script(monkeypatch, capsys):
    (script, *_) = importlib.metadata.entry_points(group="console_scripts", name="jaxllm")
    monkeypatch.setattr(sys, "argv", ["jaxllm", "--version"])
    with pytest.raises(SystemExit) as ended:
        script.load()()
    assert ended.value.code == 0 and jaxllm.__version__ in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "word"), [("jaxllm", "convert"), ("jaxllm.serve", "--http-port"), ("jaxllm.harness", "lm-eval")]
)
def test_modules_that_run(module, word):
    if module == "jaxllm.harness" and not importlib.util.find_spec("lm_eval"):
        pytest.skip("needs lm-eval")
    ended = python("-m", module, "--help")
    assert ended.returncode == 0 and word in ended.stdout, ended.stderr


def test_status(run, keyed_server, dead_address, monkeypatch):
    status, printed = run("status", keyed_server.address, "--json")
    assert status == 0 and not missing_keys(json.loads(printed.out), RELEASED["keys"]["status"])
    assert run("status", dead_address)[0] == 1
    monkeypatch.delenv("JAXLLM_API_KEY")
    assert run("status", keyed_server.address)[0] == 2


def test_plan(run, tiny_llama):
    status, printed = run("plan", tiny_llama, "--memory=1GB", "--devices=2", "--json")
    assert status == 0 and not missing_keys(json.loads(printed.out), RELEASED["keys"]["plan"])
    assert run("plan", tiny_llama, "--memory=1kB")[0] == 2


def test_batch(run, keyed_server, dead_address, tmp_path):
    def batch(name, job, address=keyed_server.address):
        jobs, results = tmp_path / f"{name}.jsonl", tmp_path / f"{name}-results.jsonl"
        jobs.write_text(json.dumps(job))
        return run("batch", jobs, results, "--server", address)[0], results

    job = {"id": "a", "prompt": "Hello", "max_tokens": 2, "logprobs": 1}
    status, results = batch("good", job)
    result = json.loads(results.read_text())
    assert (status, result["status"]) == (0, "finished") and not missing_keys(result, RELEASED["keys"]["batch"])
    status, results = batch("bad", job | {"max_tokens": -1})
    assert (status, json.loads(results.read_text())["status"]) == (0, "failed")  # although every job failed
    assert batch("lost", job, dead_address)[0] == 1


@pytest.mark.parametrize("arguments", [["no-such-command"], ["plan", "--no-such-flag"], ["generate", "a", "--top-p=7"]])
def test_a_mistake_exits_with_2(run, arguments):
    assert run(*arguments)[0] == 2


def test_sigterm_ends_a_server_with_0(tiny_llama):
    with counting_server(tiny_llama) as server:
        server.ready().process.terminate()
        assert server.wait() == 0


def test_a_loading_server_is_not_serving_and_ctrl_c_ends_it_with_130(run, tiny_llama):
    with counting_server(tiny_llama, LOAD_WHILE_EXISTS=tiny_llama, JAXLLM_API_KEY="") as server:
        status, printed = run("status", server.address, "--json")
        assert (status, json.loads(printed.out)["state"]) == (1, "loading")
        health = httpx.get(f"{server.url}/health", timeout=60)
        assert (health.status_code, health.json()["status"]) == (503, "loading")
        refused = httpx.post(f"{server.url}/v1/completions", json={"prompt": "Hi"}, timeout=60)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "unavailable")
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 130


def test_the_cluster_token_comes_from_the_environment(tiny_llama, dead_address):
    leader = ["serve", tiny_llama, "--port=0", "--http-port=0", "--cluster-port=0"]
    for arguments in (leader, ["worker", "--join", dead_address]):
        ended = python("-m", "jaxllm", *arguments, JAXLLM_CLUSTER_TOKEN="not\aprintable")
        assert ended.returncode == 2 and "token" in ended.stderr


def test_the_cpu_path_comes_from_the_environment(tiny_llama):
    ended = python("-m", "jaxllm", "generate", "Hi", "--model", tiny_llama, "--kernels=native", JAXLLM_CPU_PATH="none")
    assert ended.returncode == 2 and "JAXLLM_CPU_PATH" in ended.stderr
