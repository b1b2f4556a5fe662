"""Layer ranges, backward and sessions: the same tests in a script, on a mesh, and through a server."""

import functools
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxllm
from benchmarks.server import Server
from jaxllm import InvalidArgument
from jaxllm.api.rpc.wire_arrays import pack_tensor
from jaxllm.serve.proto import inference_pb2 as pb
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub
from tests import tiny
from tests.oracle import reference_embed, reference_layers
from tests.serve.servers import load, until

IDS = tiny.random_ids(37)
HIDDEN = np.random.default_rng(0).standard_normal((37, 72), np.float32)
SMALL = {"dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 96}


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-4)


@pytest.fixture(scope="module")
def server(tiny_llama):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with Server(tiny_llama, *flags, "--mesh=2x2", "--no-http") as started:
        yield started.ready()


@pytest.fixture(scope="module", params=["1x1", "2x2", "client"])
def model(request, tiny_llama):
    if request.param == "client":
        opened = jaxllm.Client(request.getfixturevalue("server").address, timeout=300)
    else:
        opened = jaxllm.LLM(tiny_llama, mesh=request.param, **SMALL)
    with opened:
        yield opened


# These wait on the engine's clock, which a mesh does not change.
timed = pytest.mark.parametrize("model", ["1x1", pytest.param("2x2", marks=pytest.mark.slow), "client"], indirect=True)


@pytest.fixture
def pages_in_use(request, model):
    if isinstance(model, jaxllm.Client):
        return lambda: load(request.getfixturevalue("server")).kv_tokens_used // 16
    return lambda: model._engine.load().kv_tokens_used // 16


@pytest.fixture(scope="module")
def reference(tiny_llama):
    embeddings = reference_embed(tiny_llama, IDS)
    return embeddings, *reference_layers(tiny_llama, embeddings)


def test_every_layer_equals_transformers(model, reference):
    embeddings, logits, outputs = reference
    close(model.embed(IDS), embeddings)
    close(model.forward(IDS, all_layers=True), np.stack([embeddings, *outputs]))
    close(model.forward(outputs[0], range(1, 3), all_layers=True), np.stack(outputs[:3]))
    close(model.logits(IDS), logits)


def test_ranges_compose(model):
    logits = model.logits(IDS)
    for cut in range(5):
        close(model.head(model.forward(model.forward(IDS, range(cut)), range(cut, 4))), logits)


def test_lists_and_batches_equal_each_alone(model):
    uneven = [IDS, IDS[5:6], IDS[10:30], IDS[::-1], IDS[1:]]  # more than the pool holds at once
    hidden = model.forward(uneven, range(3))
    for ids, logits in zip(uneven, model.head(model.forward(hidden, range(3, 4))), strict=True):
        close(logits, model.logits(ids))
    batch = np.array([IDS[:5], IDS[5:10]])
    states = model.forward(batch, all_layers=True)
    assert states.shape == (5, 2, 5, 72)
    close(model.head(states)[-1, 1], model.logits(IDS[5:10]))
    close(model.head(states[-1, 1, -1]), model.logits(IDS[5:10])[-1])


def test_arrays_come_back_as_they_were_passed(model):
    x, layers = HIDDEN[:8].astype(jnp.bfloat16).astype(np.float32), range(1, 2)
    expected = model.forward(x, layers)
    assert (type(expected), expected.dtype, expected.flags.writeable) == (np.ndarray, np.float32, True)
    assert type(model.forward(jnp.array(IDS))) is np.ndarray
    sharding = NamedSharding(jax.make_mesh((2, 4), ("a", "b")), PartitionSpec("a", "b"))
    on_jax = [jnp.array(x, jnp.bfloat16), jax.device_put(x, jax.devices()[3]), jax.device_put(x, sharding)]
    for given in (x.astype(np.float16), x.astype(np.float64), *on_jax):
        result = model.forward(given, layers)
        assert (type(result), result.dtype) == (type(given), given.dtype)
        assert getattr(result, "sharding", None) == getattr(given, "sharding", None)
        np.testing.assert_allclose(np.asarray(result, np.float32), expected, rtol=2**-8, atol=1e-4)
    assert model.head(on_jax[2]).sharding.spec == PartitionSpec("a", None)  # 4 devices cannot share 331 logits
    assert model.forward(on_jax[2], layers, all_layers=True).sharding.spec == PartitionSpec(None, "a", "b")
    close(model.forward(x.tolist(), layers), expected)
    torch = pytest.importorskip("torch")
    result = model.forward(torch.tensor(x, dtype=torch.bfloat16, requires_grad=True), layers)
    assert result.dtype == torch.bfloat16
    np.testing.assert_allclose(result.float(), expected, rtol=2**-8, atol=1e-4)


@functools.cache
def reference_gradients(tiny_llama, layers):
    torch = pytest.importorskip("torch")
    xs, grads, expected = [HIDDEN[:30], HIDDEN[4:5]], [HIDDEN[7:], HIDDEN[:1]], []
    for x, grad in zip(xs, grads, strict=True):
        x = torch.tensor(x, requires_grad=True)
        output = reference_layers(tiny_llama, x.detach(), layers, x)[1][layers[-1]]
        expected.append(torch.autograd.grad(output, x, torch.tensor(grad))[0])
    return xs, grads, expected


@pytest.mark.parametrize("layers", [range(4), range(1, 3), range(3, 4)], ids=str)
def test_backward_equals_transformers(model, tiny_llama, layers):
    xs, grads, expected = reference_gradients(tiny_llama, layers)
    with ThreadPoolExecutor(1) as pool:  # beside a generation, which it must neither wait for nor disturb
        beside = pool.submit(model.generate, IDS[:3], max_tokens=40, seed=1)
        gradients = model.backward(xs, grads, layers)
    for ours, theirs in zip(gradients, expected, strict=True):
        close(ours, theirs)
    assert beside.result().token_ids == model.generate(IDS[:3], max_tokens=40, seed=1).token_ids


def test_a_session_continues_its_sequence(model, pages_in_use):
    whole = model.forward(IDS, all_layers=True)
    with model.session() as session, model.session(range(2, 4)) as upper:
        for start, stop in [(0, 15), (15, 16), (16, 17), (17, 37)]:
            middle = session.forward(IDS[start:stop], range(2))
            close(session.forward(middle, range(2, 4), all_layers=True), whole[2:, start:stop])
            close(upper.forward(middle), whole[-1, start:stop])
        until(lambda: pages_in_use() == 6)
        close(model.head(model.embed(IDS)), model.head(whole[0]))  # neither needs pages
    until(lambda: pages_in_use() == 0)
    with pytest.raises(jaxllm.Unavailable, match="closed"):
        session.forward(IDS)


def test_a_refused_call_leaves_the_session_as_it_was(model):
    expected = model.forward(IDS)
    with model.session() as session:
        middle = session.forward(IDS[:30], range(1))
        for x, message in [(IDS[30:], "layer 0 has run 30 tokens and layer 1 has run 0"), ([IDS, IDS], "holds one")]:
            with pytest.raises(InvalidArgument, match=message):
                session.forward(x)
        session.forward(middle, range(1, 4))
        with pytest.raises(InvalidArgument, match="97 tokens, but max_context is 96"):
            session.forward([5] * 67)
        close(session.forward(IDS[30:]), expected[30:])


@timed
def test_a_session_waits_for_pages_or_times_out(model):
    expected = model.forward(IDS)
    with model.session() as holder, model.session(timeout=1) as hasty, model.session(timeout=300) as patient:
        hasty.forward(IDS[:10])
        holder.forward([5] * 80)
        with pytest.raises(jaxllm.Overloaded, match="waited 1 s"):
            hasty.forward(IDS[10:])
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(patient.forward, IDS)
            close(hasty.forward(IDS[10:16]), expected[10:16])  # within the page that it has
            assert not waiting.done()
            holder.close()
            close(waiting.result(), expected)


@timed
def test_idle_and_dropped_sessions_are_freed(model, pages_in_use):
    with model.session(idle_timeout=1.5) as session:
        session.forward(IDS)
        until(lambda: pages_in_use() == 0)
        with pytest.raises(jaxllm.Unavailable, match=r"after 1\.5 s of idleness"):
            session.forward(IDS)
    model.session().forward(IDS)
    gc.collect()
    until(lambda: pages_in_use() == 0)


def test_bad_arguments(model):
    nan = np.where(np.arange(37)[:, None] == 5, np.nan, HIDDEN)
    for call, message in [
        (lambda: model.forward(IDS, range(5)), "model has 4 layers"),
        (lambda: model.forward(HIDDEN, range(3, 1)), "0 <= a <= b <= 4"),
        (lambda: model.forward(HIDDEN, range(-1, 2)), "0 <= a <= b <= 4"),
        (lambda: model.forward(IDS, range(10**9), all_layers=True), "model has 4 layers"),
        (lambda: model.forward(IDS, range(0, 4, 2)), "consecutive"),
        (lambda: model.forward(IDS, (0, 2)), "range"),
        (lambda: model.forward(IDS, range(1, 2)), "ids enter at layer 0"),
        (lambda: model.forward([331]), "id 331"),
        (lambda: model.forward([]), "empty"),
        (lambda: model.forward([IDS, []]), r"x\[1\] is empty"),
        (lambda: model.forward("Hello"), "tokenize"),
        (lambda: model.forward(None), "array of integers or floats"),
        (lambda: model.forward([5] * 97), "97 tokens, but max_context is 96"),
        (lambda: model.forward(HIDDEN[:, :71]), r"\[tokens, 72\], got float32 \[37, 71\]"),
        (lambda: model.forward(HIDDEN[None, None]), r"got float32 \[1, 1, 37, 72\]"),
        (lambda: model.forward(nan), "NaN or infinity at token 5"),
        (lambda: model.embed(HIDDEN), "integer token ids"),
        (lambda: model.head(IDS), "embed"),
        (lambda: model.head(1.0), r"\[tokens, 72\]"),
        (lambda: model.backward(IDS, HIDDEN), "embed"),
        (lambda: model.backward(HIDDEN, HIDDEN[:5]), "grad has 5"),
        (lambda: model.backward([HIDDEN, HIDDEN], HIDDEN), "2 sequences"),
        (lambda: model.session(range(9)).forward(IDS), "model has 4 layers"),
        (lambda: model.session(timeout=0), "timeout must be"),
        (lambda: jax.jit(model.forward)(HIDDEN), "differentiable"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()


def test_messages_past_the_default_size_of_grpc(server):
    x = np.tile(HIDDEN.astype(np.float64), (250, 1))
    assert x.nbytes > 5 * 2**20
    with jaxllm.Client(server.address) as client:
        np.testing.assert_array_equal(client.forward(x, range(2, 2)), x)
        with pytest.raises(InvalidArgument, match="the reply would have 288000000 bytes"):
            client.embed(np.zeros(10**6, np.int32))


def test_tensors_on_the_wire_are_checked(server):
    half = pack_tensor(HIDDEN.astype(np.float16))
    with grpc.insecure_channel(server.address) as channel:
        stub = InferenceStub(channel)
        (output,) = stub.Forward(pb.ForwardRequest(x=half)).outputs
        assert (output.dtype, list(output.shape), len(output.data)) == ("float16", [37, 72], 37 * 72 * 2)
        assert len(list(stub.Session(iter([pb.SessionRequest(forward={"x": half})] * 2)))) == 2
        for x, message in [
            ({}, "x.dtype must be"),
            ({"dtype": "float32", "shape": [37, 72], "data": half.data}, "has 5328 bytes"),
            ({"dtype": "float16", "shape": [-37, -72], "data": half.data}, "x.shape must be"),
        ]:
            with pytest.raises(grpc.RpcError, match=message) as caught:
                stub.Forward(pb.ForwardRequest(x=x))
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    until(lambda: load(server).kv_tokens_used == 0)


def test_a_killed_clients_session_is_freed(server):
    code = (
        "import sys, jaxllm; s = jaxllm.Client(sys.argv[1]).session(); s.forward([5] * 20); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, server.address], **pipes) as process:
        process.stdout.readline()
        used = load(server).kv_tokens_used
        process.kill()
    assert used == 32
    until(lambda: load(server).kv_tokens_used == 0)


def test_a_clients_timeout_is_for_each_call_of_a_session(server):
    other, client = jaxllm.Client(server.address), jaxllm.Client(server.address, timeout=2)
    with other, client, other.session() as holder, client.session() as session:
        holder.forward([5] * 80)
        time.sleep(2.1)
        session.forward([5])
        with pytest.raises(jaxllm.Unavailable, match="timeout of 2"):
            session.forward(IDS)
    until(lambda: load(server).kv_tokens_used == 0)
