"""Adapters through every front end of a leader with two workers, which get the factors from it."""

import json

import httpx
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import jaxllm
from benchmarks.cluster import Cluster, Streams, until
from jaxllm import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli import batch, generate
from jaxllm.serve.adapters import AdapterUpdates
from tests.oracle import reference_logits
from tests.weights.adapters import IDS, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def logits(tiny_llama, home):
    targets = {"first": "all-linear", "open/second": ["q_proj", "up_proj"], "secret": ["v_proj"]}
    return {name: train(tiny_llama, home / name, target_modules=own) for name, own in targets.items()}


@pytest.fixture(scope="module")
def local(tiny_llama, home, logits):
    adapters = {"first": home / "first", "second": home / "open/second"}
    with jaxllm.LLM(tiny_llama, adapters=adapters, dtype="float32", max_step_tokens=4) as llm:
        yield llm


@pytest.fixture(scope="module")
def cluster(tiny_llama, home, logits):
    (home / "open/link").symlink_to(home / "secret")
    (home / "serve.yaml").write_text("adapters:\n  first: first\nallow-adapters-from: [open, arrays]\n")
    flags = ["--config=serve.yaml", "--dtype=float32", "--max-step-tokens=4", "--min-workers=2", "--no-rehearse"]
    flags += ["--mesh=1x2", "--served-model-name=tiny", "--max-adapter-rank=6"]
    with Cluster(home, str(tiny_llama), *flags, module="tests.cluster.eager_leader") as cluster:
        for name in "ab":
            cluster.start_worker(name, "--heartbeat-interval=0.4", "--threads=1", "--memory=1GB")
        cluster.serves_on("ab")
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with jaxllm.Client(cluster.leader.address, timeout=300) as connected:
        yield connected


@pytest.fixture
def post(cluster):
    return lambda route, **body: httpx.post(cluster.leader.url + route, json=body, timeout=300)


def test_grpc(client, local, logits, tiny_llama):
    np.testing.assert_allclose(client.logits(IDS, adapter="first"), logits["first"], atol=1e-4)
    np.testing.assert_allclose(client.logits(IDS), reference_logits(tiny_llama, IDS), atol=1e-4)
    for call in (lambda m: m.score(IDS, adapter="first").logprobs, lambda m: m.embeddings(IDS, adapter="first")):
        np.testing.assert_allclose(call(client), call(local), atol=1e-4)
    with pytest.raises(InvalidArgument, match="there is no adapter 'none'") as caught:
        client.generate(IDS, adapter="none")
    assert (caught.value.param, caught.value.code) == ("adapter", "adapter_not_found")


def test_http_lists_adapters_and_picks_one_by_model(cluster, post, local):
    assert post("/v1/load_lora_adapter", lora_name="second", lora_path="second").status_code == 200
    listed = httpx.get(f"{cluster.leader.url}/v1/models").json()["data"]
    assert [(one["id"], one.get("parent")) for one in listed] == [("tiny", None), ("first", "tiny"), ("second", "tiny")]
    assert httpx.get(f"{cluster.leader.url}/v1/models/second").json() == listed[2]
    texts = {name: local.chat(MESSAGES, adapter=name, **GREEDY).text for name in (None, "first", "second")}
    assert len(set(texts.values())) == 3
    for name, text in texts.items():
        reply = post("/v1/chat/completions", model=name, messages=MESSAGES, **GREEDY).json()
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == (name or "tiny", text)
    reply = post("/v1/messages", model="second", messages=MESSAGES, **GREEDY).json()
    assert (reply["model"], reply["content"][0]["text"]) == ("second", texts["second"])
    reply = post("/v1/responses", model="second", input="Hello", max_output_tokens=8, temperature=0, ignore_eos=True)
    assert reply.json()["output"][0]["content"][0]["text"] == texts["second"]
    (embedding,) = post("/v1/embeddings", model="second", input=IDS).json()["data"]
    np.testing.assert_allclose(embedding["embedding"], local.embeddings(IDS, adapter="second"), atol=1e-4)
    assert post("/v1/completions", model="first", adapter="second", prompt="Hi").status_code == 400
    assert post("/v1/unload_lora_adapter", lora_name="second").status_code == 200
    assert post("/v1/completions", model="second", prompt="Hi").status_code == 404


def test_batch_lines_and_the_flag_pick_an_adapter(cluster, local, tmp_path):
    body = {"prompt": IDS, **GREEDY}
    lines = [body, body | {"adapter": "first"}, body | {"adapter": "none"}]
    lines += [{"custom_id": n, "url": "/v1/completions", "body": body | {"model": n}} for n in ("first", "gpt-4")]
    (tmp_path / "jobs").write_text("".join(json.dumps(line) + "\n" for line in lines))
    plain, adapted = (local.generate(IDS, adapter=name, **GREEDY).text for name in (None, "first"))
    for flags, default in ([], plain), (["--adapter=first"], adapted):
        files = tmp_path / "jobs", tmp_path / f"results{len(flags)}"
        assert (
            not CliRunner()
            .invoke(batch.command, [*map(str, files), "--server", cluster.leader.address, *flags])
            .exit_code
        )
        results = sorted(map(json.loads, files[1].read_text().splitlines()), key=lambda result: result["line"])
        assert "there is no adapter 'none'" in results.pop(2)["error"]
        texts = [(r["response"]["body"] if "response" in r else r)["choices"][0]["text"] for r in results]
        assert texts == [default, adapted, adapted, default]
    flags = [str(tmp_path / "jobs"), str(tmp_path / "none"), "--server", cluster.leader.address, "--adapter=typo"]
    assert "--adapter is 'typo', but the server has ['first']" in str(
        CliRunner().invoke(batch.command, flags).exception
    )
    assert not (tmp_path / "none").read_text()


def test_a_batch_on_some_layers_is_no_fault_of_its_jobs(tiny_llama, tmp_path):
    (tmp_path / "jobs").write_text('{"prompt": "Hi"}\n')
    flags = [str(tmp_path / "jobs"), str(tmp_path / "results"), f"--model={tiny_llama}", "--layers=0:2"]
    assert "needs every layer" in str(CliRunner().invoke(batch.command, flags).exception)
    assert not (tmp_path / "results").read_text()


def test_beside_a_prompt_adapter_is_a_name_or_else_a_source_to_merge(local, tiny_llama, home):
    expected, first = local.generate("Hello", adapter="first", **GREEDY).text, str(home / "first")
    options = {"model": tiny_llama, "dtype": "float32", "max_step_tokens": 4, **GREEDY}
    assert jaxllm.generate("Hello", adapters={"a": first}, adapter="a", **options).text == expected
    assert jaxllm.generate("Hello", adapter=first, **options).text == expected
    arrays = {name: x.copy() for name, x in load_file(home / "first/adapter_model.safetensors").items()}
    jaxllm.generate("Hello", adapters={"a": arrays}, adapter="a", **options)
    for array in arrays.values():
        array[:] = 0
    plain = local.generate("Hello", **GREEDY).text
    assert jaxllm.generate("Hello", adapters={"a": arrays}, adapter="a", **options).text == plain
    jaxllm.unload()
    with pytest.raises(InvalidArgument, match="name it in each request"):
        jaxllm.LLM(tiny_llama, adapters={"a": first}, adapter="a")
    flags = [f"--model={tiny_llama}", "--dtype=float32", "--max-step-tokens=4", "--max-tokens=8", "--temperature=0"]
    for own in ([f"--adapters=a={first}", "--adapter=a"], [f"--adapter={first}"]):
        printed = CliRunner().invoke(generate.command, ["Hello", "--ignore-eos", *flags, *own]).stdout_bytes
        assert printed.decode() == expected + "\n"


def test_callers_reach_only_the_folders_that_are_allowed(client, post, home):
    for source in (home / "secret", home / "missing", "../secret", "link", "~", "org/name", "http://127.0.0.1:1/a"):
        with pytest.raises(InvalidArgument, match="is no folder within those of --allow-adapters-from"):
            client.add_adapter("x", source)
    assert post("/v1/load_lora_adapter", lora_name="x", lora_path="../secret").status_code == 403
    with pytest.raises(InvalidArgument, match="name of the model itself"):
        client.add_adapter("tiny", "second")
    name = "model.layers.0.self_attn.q_proj.lora_{}.weight".format
    with pytest.raises(InvalidArgument, match="has the rank 7, but the limit is 6"):
        client.add_adapter("x", {name("A"): np.ones((7, 72)), name("B"): np.ones((72, 7))})
    assert client.adapters == ["first"]


def test_a_server_takes_no_changes_by_default(narrow_server, home):
    with jaxllm.Client([narrow_server.address]) as client:
        for source in (home / "first", {"a": np.ones((1, 1))}):
            with pytest.raises(InvalidArgument, match=r"failed on 1 of 1 servers.*takes no.*--allow-adapters-from"):
                client.add_adapter("x", source)
        with pytest.raises(InvalidArgument, match="takes no changes"):
            client.remove_adapter("x")
    assert httpx.post(f"{narrow_server.url}/v1/unload_lora_adapter", json={"lora_name": "x"}).status_code == 403


def test_a_hub_id_never_stands_for_a_folder(local, home, monkeypatch):
    asked = []

    def hub(repo, *_):
        asked.append(repo)
        raise InvalidArgument("not on this hub")

    monkeypatch.chdir(home)
    monkeypatch.setattr("jaxllm.weights.hub.Hub", hub)
    with pytest.raises(InvalidArgument, match="not on this hub"):
        AdapterUpdates(["hub"], "tiny").add(local._engine, "x", "open/second")
    assert asked == ["open/second"]


def test_adapters_survive_a_recovery(cluster, client, local, home):
    arrays = load_file(home / "open/second/adapter_model.safetensors")
    client.add_adapter("second", {name: x * (1.5 if "lora_B" in name else 1) for name, x in arrays.items()})
    requests = [(IDS, GREEDY | {"max_tokens": 80, "adapter": name}) for name in (None, "first", "second")]
    expected = [local.generate(prompt, **options).token_ids for prompt, options in requests]
    with Streams(client, requests, expected) as streams:
        meshes = cluster.meshes()
        cluster.runner("b").kill()
        until(lambda: cluster.meshes() > meshes)
        streams.flowing()
    client.remove_adapter("second")
    assert streams.failures == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["./lora"], "needs a name and a source"),
        (["https://host/a?signature=secret"], "needs a name and a source"),
        (["a=x", "a=y"], "has 'a' twice"),
        ({"a b": "x"}, "an adapter's name"),
        ({"a": None}, "the source of 'a'"),
    ],
)
def test_wrong_options(given, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        Options(adapters=given)
    assert "secret" not in str(caught.value)
