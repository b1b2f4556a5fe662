"""Replicas without a leader: in a script, in the commands, and across a script's processes."""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from safetensors.numpy import load_file, save_file

import jaxllm
from benchmarks.server import Server
from jaxllm import InvalidArgument
from jaxllm.cli.main import cli
from jaxllm.cluster.launch import free_port
from jaxllm.mesh.devices import replica_meshes
from tests import tiny
from tests.api import spread_script
from tests.api.script import PROMPTS, SMALL
from tests.cluster.processes import JAXLLM, environment, run_together
from tests.oracle import reference_greedy

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def mesh_of(**sizes):
    return Mesh(np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()]), tuple(sizes))


def ids(mesh):
    return np.vectorize(lambda device: device.id)(mesh.devices).tolist()


@pytest.fixture(scope="module")
def expected(llm):
    return spread_script.answers(llm)


def assert_answers(found, expected):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "replicas"),
    [
        ({"data": 2, "model": 2}, [[[0, 1]], [[2, 3]]]),
        ({"model": 2, "data": 2}, [[[0, 2]], [[1, 3]]]),
        ({"tensor": 2, "fsdp": 1, "data": 2, "stage": 2}, [[[0, 4], [1, 5]], [[2, 6], [3, 7]]]),
        ({"stage": 2}, [[[0], [1]]]),
        ({"data": 3}, [[[0]], [[1]], [[2]]]),
        ({"x": 1}, [[[0]]]),
    ],
)
def test_axes_come_in_any_order(sizes, replicas):
    assert list(map(ids, replica_meshes(mesh_of(**sizes)))) == replicas


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mesh": mesh_of(data=2, fsdp=2)}, "unknown axis 'fsdp' of size 2"),
        (lambda: {"mesh": mesh_of(model=2, tensor=1)}, "both 'model' and 'tensor'"),
        (lambda: {"mesh": mesh_of(data=2), "replicas": 3}, "replicas is 3, but the mesh's data axis has the size 2"),
        (lambda: {"mesh": mesh_of(model=2), "replicas": 2}, "give the mesh a data axis"),
        (lambda: {"mesh": AbstractMesh((2,), ("data",))}, "Mesh that has devices"),
        (lambda: {"mesh": "2x2", "replicas": 3}, "mesh 2x2 with 3 replicas needs 12 devices, found 10"),
        (lambda: {"replicas": "auto"}, "for a leader of workers"),
        (lambda: {"replicas": 0}, "from 1 to 4096"),
        (lambda: {"replicas": True}, "from 1 to 4096"),
    ],
)
def test_mistakes(tiny_llama, options, message):
    with pytest.raises(InvalidArgument, match=message):
        jaxllm.LLM(tiny_llama, **options())


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        (lambda: {"replicas": 2}, (2, 1, 1)),
        pytest.param(lambda: {"replicas": 2, "mesh": "2x2"}, (2, 2, 2), marks=pytest.mark.slow),
        pytest.param(lambda: {"replicas": 3, "stage_layers": [3, 1]}, (3, 2, 1), marks=pytest.mark.slow),
        pytest.param(lambda: {"mesh": jax.make_mesh((3, 2), ("model", "data"))}, (2, 1, 3), marks=pytest.mark.slow),
    ],
)
def test_replicas_answer_as_one_engine_does(tiny_llama, tmp_path, llm, expected, options, shape):
    with jaxllm.LLM(tiny_llama, **SMALL, **options()) as many:
        assert dict(many.mesh.shape) == dict(zip(("data", "stage", "tensor"), shape, strict=True))
        assert many.partition_specs == llm.partition_specs
        assert all(NamedSharding(many.mesh, spec) for spec in many.partition_specs.values())
        assert_answers(spread_script.answers(many), expected)
        assert all(engine.load().generated_tokens and engine.intake is many._engine.intake for engine in many._engines)
        with ThreadPoolExecutor(9) as pool:
            found = pool.map(lambda prompt: many.generate(prompt, **GREEDY).token_ids, PROMPTS * 3)
        assert list(found) == [reference_greedy(tiny_llama, prompt, 6) for prompt in PROMPTS] * 3
        tuned = tiny.write_model(tmp_path, tiny.LLAMA, seed=1, tokenizer=False)
        many.load_weights(load_file(tuned / "model.safetensors"))
        found = many.generate([PROMPTS[1]] * 4, **GREEDY)
        assert [each.token_ids for each in found] == [reference_greedy(tuned, PROMPTS[1], 6)] * 4
    assert all(engine.stopped.done() for engine in many._engines)
    with pytest.raises(jaxllm.Unavailable, match="closed"):
        many.generate([5])


def test_threads_and_memory_are_shared_out(tiny_llama, monkeypatch):
    monkeypatch.setattr("jaxllm.runner.replicas.host_memory", lambda: 12_000_000)

    def shares(replicas):
        with jaxllm.LLM(tiny_llama, mesh="1x1", replicas=replicas, threads=8, draft_model=tiny_llama) as llm:
            networks = [each.network for runner in llm._runners for each in (runner, runner._draft.runner)]
            return {network.kernels.threads for network in networks}, {r.limits.kv_tokens for r in llm._runners}

    (threads_of_2, (tokens_of_2,)), (threads_of_4, (tokens_of_4,)) = shares(2), shares(4)
    assert (threads_of_2, threads_of_4) == ({4}, {2}) and tokens_of_4 <= tokens_of_2 / 2


def test_accelerators_are_shared_out(tiny_llama, monkeypatch):
    """The planner takes the ten virtual devices for GPUs."""
    monkeypatch.setattr("jaxllm.runner.replicas.find_devices", lambda wanted: [SimpleNamespace(platform="gpu")] * 10)
    with jaxllm.LLM(tiny_llama, replicas=3, **SMALL) as llm:
        assert llm.mesh.shape["data"] == 3 and np.ravel(ids(llm.mesh)).tolist() == list(range(9))


def test_the_example(tiny_llama, monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "replicas.py")
    monkeypatch.setattr(sys, "argv", [script, str(tiny_llama)])
    prompts = runpy.run_path(script, run_name="__main__")["PROMPTS"]
    with jaxllm.LLM(tiny_llama) as llm:
        texts = [repr(completion.text) for completion in llm.generate(prompts, max_tokens=16, seed=0)]
    assert capsys.readouterr().out.splitlines() == ["{'data': 2, 'stage': 1, 'tensor': 2}", *texts]


def test_generate_and_batch(tiny_llama, llm, tmp_path, capsys):
    text, flags = llm.generate("Hi", max_tokens=4, seed=1).text, [f"--model={tiny_llama}", "--replicas=2", *FLAGS]
    assert jaxllm.generate("Hi", model=tiny_llama, replicas=2, max_tokens=4, seed=1, **SMALL).text == text
    jaxllm.unload()
    cli.main(["generate", "Hi", "--max-tokens=4", "--seed=1", *flags], standalone_mode=False)
    assert capsys.readouterr().out == text + "\n"
    jobs, results = tmp_path / "jobs.jsonl", tmp_path / "results.jsonl"
    jobs.write_text("".join(json.dumps({"id": n, "prompt": "Hi", "max_tokens": 4, "seed": 1}) + "\n" for n in "abcd"))
    cli.main(["batch", str(jobs), str(results), *flags], standalone_mode=False)
    assert [json.loads(line)["choices"][0]["text"] for line in results.read_text().splitlines()] == [text] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate Hi --stats", "--stats measures one mesh"),
        ("serve --coordinator=127.0.0.1:{} --num-processes=2 --process-id=0", "use --cluster-port and workers"),
    ],
)
def test_commands_that_have_one_mesh(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        cli.main([*arguments.format(free_port()).split(), "--replicas=2"], standalone_mode=False)


def test_a_server_on_one_host(tiny_llama):
    with Server(tiny_llama, "--replicas=2", *FLAGS, env=environment()) as server:
        with jaxllm.Client(server.ready().address) as client:
            found = client.generate([PROMPTS[1]], n=4, **GREEDY)[0] + client.generate(PROMPTS, **GREEDY)
            status = client._status()
        assert [c.token_ids for c in found] == [reference_greedy(tiny_llama, p, 6) for p in [PROMPTS[1]] * 4 + PROMPTS]
        assert [replica.load.generated_tokens > 0 for replica in status.replicas] == [True, True]
        assert status.load.kv_tokens == 256 and server.metrics()["jaxllm_replica_serving"] == 2
        server.process.terminate()
        assert server.wait() == 0


def run_cases(model, folder, count, *cases):
    command = [*JAXLLM, "launch", "-n", count, "--", sys.executable, "-m", spread_script.__name__, model, folder]
    (run,) = run_together([[*command, *cases]])
    assert run.returncode == 0, run.stderr
    return [json.loads((folder / f"{process}.json").read_text()) for process in range(count)]


def assert_spread(found, expected, shape):
    for own in found:
        assert_answers(own["answers"], expected)
        assert list(own["mesh"].values()) == shape and all(own["generated here"])
        assert own["unseeded"] == found[0]["unseeded"] and "disagree on prompt" in own["disagreement"]
        assert "it has 240 tokens" in own["long session"] and own["new weights"] == [[0]] * 4
        assert own["in its pages"] == 8 and own["closed"] == "Unavailable: the model was closed"


def test_every_process_gets_every_result(tiny_llama, tmp_path, expected):
    tensors = load_file(file := tiny.write_model(tmp_path / "broken", tiny.LLAMA) / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = np.nan
    save_file(tensors, file)
    found = run_cases(tiny_llama, tmp_path, 2, "no_mesh", "unlike", "failing")
    assert all("not finite" in own["failing"][0] and own["failing"][1] == 2 for own in found)
    assert_spread([own["no_mesh"] for own in found], expected, [2, 1, 1])
    assert all("disagree on quantize" in own["unlike"] for own in found)


@pytest.mark.slow
def test_processes_that_have_several_devices(tmp_path, llm, expected):
    model = tiny.write_model(tmp_path / "model", tiny.LLAMA, max_position_embeddings=2048)
    found = run_cases(model, tmp_path, 2, "string", "own_mesh", "crossed", "uneven", "tools", "gradients")
    assert_spread([own["string"] for own in found], expected, [2, 1, 2])
    assert_spread([own["own_mesh"] for own in found], expected, [4, 1, 1])
    assert all("has devices of replicas 0 and 1" in own["crossed"] and own["tools"] == "f" for own in found)
    assert all("3 replicas do not fall evenly on 2 processes" in own["uneven"] for own in found)
    np.testing.assert_allclose([own["gradients"] for own in found], [spread_script.gradients(llm)] * 2, atol=1e-3)


@pytest.mark.slow
def test_replicas_that_each_span_processes(tiny_llama, tmp_path, expected):
    assert_spread([own["string"] for own in run_cases(tiny_llama, tmp_path, 4, "string")], expected, [2, 1, 2])
