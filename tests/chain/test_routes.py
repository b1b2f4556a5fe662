"""Which servers a chain takes, which it refuses, and what a server with some layers refuses."""

import shutil
import time
from itertools import pairwise, product

import grpc
import httpx
import numpy as np
import pytest
from click.testing import CliRunner

import jaxllm
from jaxllm.api.hops.routes import Peer, follow, quickest, read_route, shown
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire_arrays
from jaxllm.base.options import Options
from jaxllm.cli.status import command as status
from jaxllm.engine.passes import Pass
from jaxllm.runner import identity
from jaxllm.runner.opening import open_model
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.chain.servers import load
from tests.serve.servers import counting_server
from tests.serve.test_server import write_certificate
from tests.weights.adapters import train
from tests.weights.test_facts import UP, tuned

IDS = tiny.random_ids(5)
HELD = {"a": range(20), "b": range(10, 30), "c": range(25, 30), "whole": range(30)}


def test_the_quickest_route_beats_every_other():
    rng = np.random.default_rng(0)
    for _ in range(100):
        ranges = [range(*sorted(rng.choice(6, 2, replace=False).tolist())) for _ in range(4)]
        peers = [Peer(str(n), None, own, None, 0, *rng.random(2)) for n, own in enumerate(ranges)]
        costs = [
            sum(peer.layer_seconds + peer.hop_seconds * (peer is not last) for last, peer in pairwise([None, *owners]))
            for owners in product(*([peer for peer in peers if layer in peer.layers] for layer in range(5)))
        ]
        route = quickest(peers, range(5))
        assert bool(route) == bool(costs)
        if route:
            assert [layer for hop in route for layer in hop.layers if layer in hop.peer.layers] == [*range(5)]
            assert sum(p.hop_seconds + len(own) * p.layer_seconds for p, own in route) == pytest.approx(min(costs))


def followed(route, layers=range(30)):
    peers = {name: Peer(name, None, held, None, 0) for name, held in HELD.items()}
    return " ".join(f"{p.address}={shown(own)}" for p, own in follow(read_route(route, [*HELD]), peers, layers))


def test_a_given_route():
    assert followed(["a", "b"]) == "a=0:20 b=20:30"
    assert followed(["whole", "b", "c"]) == "whole=0:28 b=28:29 c=29:30"
    assert followed([("a", "0:12"), "b"]) == followed(["a", ("b", range(12, 30))]) == "a=0:12 b=12:30"
    assert followed([("a", "0:12"), ("b", "12:30")], range(5, 15)) == "a=5:12 b=12:15"
    assert followed(["a", "b", "c"], range(3)) == "a=0:3" and followed(["a", "b"], range(30, 30)) == "b=30:30"


@pytest.mark.parametrize(
    ("route", "message"),
    [
        (["a", "c"], "no server for layers 20:25"),
        ([("a", "0:5"), ("b", "12:28")], "no server for layers 5:12, 28:30"),
        ([("a", "0:21"), "b"], "gives layers 0:21 to a, which holds 0:20"),
        ([("a", "0:20"), ("b", "15:30")], "each of layers 0:30 once"),
        (["b", "a"], "in order"),
        (["a", "d"], "'d', which is not among the chain's servers"),
        ("a", "route must be a list"),
        ([("a", 3)], "FIRST:STOP"),
    ],
)
def test_wrong_routes(route, message):
    with pytest.raises(jaxllm.InvalidArgument, match=message):
        followed(route)


def test_a_slow_server_gets_only_the_layers_that_no_other_holds(serve, join, part, monkeypatch):
    slow, first, last = serve("0:4"), serve("0:1"), serve("2:4")
    for server in (first, last):
        server.llm.forward(np.ones((1, 72)))  # which compiles
    submit = slow.engine.runner.submit
    delay = lambda step: time.sleep(0.25 * (step.stop_layer - step.first_layer))  # noqa: E731
    monkeypatch.setattr(slow.engine.runner, "submit", lambda step: delay(step) or submit(step))
    chain = join(slow, first, last)
    monkeypatch.undo()
    route = chain.route()
    assert route == [(first.address, range(1)), (slow.address, range(1, 2)), (last.address, range(2, 4))]
    assert chain.route("2:3") == [(last.address, range(2, 3))]
    expected = part("0:4").generate(IDS, seed=1, max_tokens=4).text
    for given, steps in ((None, 4), (route, 4), ([slow.address], 0)):
        before = last.engine.load().steps
        assert chain.generate(IDS, seed=1, max_tokens=4, route=given).text == expected
        assert last.engine.load().steps - before == steps


def test_gaps_are_named(serve, join):
    first, middle, last = serve("0:1"), serve("1:3"), serve("2:4")
    with pytest.raises(jaxllm.InvalidArgument, match="no server holds layers 1:2;"):
        join(first, last)
    with pytest.raises(jaxllm.InvalidArgument, match="no server holds layers 0:1, 3:4;"):
        join(middle)
    middle.stop()
    with pytest.raises(jaxllm.Unavailable, match=f"no server holds layers 1:2: {middle.address} is unavailable"):
        join(first, middle, last)
    chain = join(serve("0:2"), middle, last)
    with pytest.raises(jaxllm.Unavailable, match=f"cannot use: {middle.address}"):
        chain.generate(IDS, route=[middle.address])
    for addresses in ([], first.address, [5]):
        with pytest.raises(jaxllm.InvalidArgument, match="addresses must be a list"):
            jaxllm.Chain(addresses)


def test_a_fine_tune_is_refused_and_a_copy_is_not(serve, join, tiny_llama, tmp_path):
    first = serve("0:1", name="base")
    with load(tuned(tiny_llama, tmp_path / "tuned", UP), "2:4") as other:
        last = serve(other, name="tuned")
        with pytest.raises(jaxllm.InvalidArgument, match="checksum in layer 1") as refused:
            join(first, last)
    assert f"{first.address} (base)" in str(refused.value) and f"{last.address} (tuned)" in str(refused.value)
    with load(shutil.copytree(tiny_llama, tmp_path / "copy"), "1:4", quantize="int8", dtype=None) as same:
        assert len(join(first, serve(same, name="another name")).route()) == 2


def facts(model, **options):
    return open_model(Options(model, **options)).intake(None, 1).identity()


def differences(one, other):
    return sorted(name for name in one.keys() & other.keys() if one[name] != other[name])


def test_what_identity_depends_on(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_VALUES", 500)  # as with a model of real size
    base = facts(tiny_llama)
    assert facts(tiny_llama, layers="1:2", quantize="int4", max_context=32) == base
    assert differences(base, facts(tuned(tiny_llama, tmp_path / "tuned", UP))) == ["weights' checksum in layer 1"]
    assert differences(base, facts(tiny.write_model(tmp_path / "rope", tiny.LLAMA, rope_theta=5e5))) == [
        "config's rope"
    ]
    train(tiny_llama, tmp_path / "lora")
    merged = facts(tiny_llama, adapter=tmp_path / "lora", layers="0:1")
    assert differences(base, merged) == ["merged adapter"]
    assert merged == facts(tiny_llama, adapter=shutil.copytree(tmp_path / "lora", tmp_path / "moved"), layers="3:4")


@pytest.mark.slow
def test_only_a_conversion_that_keeps_the_weights_is_the_same_model(tiny_llama, tmp_path):
    convert(open_source(tiny_llama), tmp_path / "plain")
    convert(open_source(tiny_llama), tmp_path / "int8", quantize="int8")
    assert facts(tmp_path / "plain") == facts(tiny_llama)
    assert "weights' checksum in layer 0" in differences(facts(tmp_path / "int8"), facts(tiny_llama))


def test_a_key_and_tls(serve, tmp_path):
    cert, key = write_certificate(tmp_path)
    servers = [serve(layers, tls_cert=cert, tls_key=key, api_key="sesame") for layers in ("0:2", "2:4")]
    addresses = [f"localhost:{server.port}" for server in servers]
    with jaxllm.Chain(addresses, "sesame", ca_file=cert) as chain:
        assert len(chain.generate(IDS, max_tokens=2, ignore_eos=True).token_ids) == 2
    with pytest.raises(jaxllm.InvalidArgument, match="API key is wrong"):
        jaxllm.Chain(addresses, "sesam", ca_file=cert)


@pytest.mark.parametrize("remote", [False, True])
def test_a_part_refuses_what_it_cannot_do(serve, part, remote):
    server, x = serve("1:3"), np.ones((2, 72), np.float32)
    with jaxllm.Client(server.address) as client:
        model = client if remote else server.llm
        calls = [model.generate, model.score, model.embeddings, model.forward, model.embed, model.logits]
        calls += [lambda ids: model.head(x), lambda ids: model.forward(x, range(2, 4))]
        calls += [lambda ids: model.backward(x, x, range(2)), lambda ids: model.session(range(4)).forward(x)]
        for call in calls:
            with pytest.raises(jaxllm.InvalidArgument, match=r"only layers 1:3 of 4 .*jaxllm\.Chain") as refused:
                call(IDS)
            assert refused.value.code == "layers_not_held"
        np.testing.assert_allclose(model.forward(x), part("0:4").forward(x, range(1, 3)), atol=1e-4)
    assert "layers        1:3 of 4\n" in CliRunner().invoke(status, [server.address]).stdout


def test_http_refuses_too(tiny_llama):
    with counting_server(tiny_llama, "--layers=0:2") as server:
        url, messages = server.ready().url, [{"role": "user", "content": "Hi"}]
        bodies = {"completions": {"prompt": "a", "stream": True}, "chat/completions": {"messages": messages}}
        bodies |= {"embeddings": {"input": "a"}, "responses": {"input": "a"}}
        bodies["messages"] = {"messages": messages, "max_tokens": 1}
        for route, body in bodies.items():
            reply = httpx.post(f"{url}/v1/{route}", json=body, timeout=60)
            assert reply.status_code == 400 and "only layers 0:2 of 4" in reply.text and "Chain" in reply.text


def test_a_relay_out_of_order_is_refused_and_the_session_goes_on(serve, part):
    generate = pb.GenerateRequest(token_ids=IDS, sampling=pb.Sampling(max_tokens=1, temperature=0))
    opening, x = pb.SessionRequest(relay=pb.Relay(generate=generate)), part("0:2").forward(IDS)
    passes = Pass(np.tile(x, (2, 1))), Pass(x, range(2, 3)), Pass(x, head=True), Pass(x), Pass(x[:1])
    requests = [opening, opening, *(pb.SessionRequest(forward=wire_arrays.pack_forward(one)) for one in passes)]
    with grpc.insecure_channel(serve("2:4").address) as channel:
        replies = [*InferenceStub(channel).Session(iter(requests), timeout=120)]
    errors = ["", "first request", "has 5 left", "up to the last layer", "up to the last layer", "", "has 0 left"]
    assert all(
        part in reply.error and bool(part) == bool(reply.error) for part, reply in zip(errors, replies, strict=True)
    )
    assert replies[0].prompt_token_ids == IDS
    assert replies[5].generate.token_ids == part("0:4").generate(IDS, max_tokens=1, temperature=0).token_ids
