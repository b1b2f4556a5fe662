"""A client with several servers: processes that get signals, and scripted ones in this process."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

import jaxllm
from benchmarks.load import FLAGS
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.cli.chat import command as chat
from jaxllm.engine.intake import Ask
from jaxllm.engine.outputs import join_chunks
from jaxllm.serve.proto import inference_pb2_grpc
from tests.api.test_client import assert_same
from tests.serve.counting_server import counted
from tests.serve.servers import counting_server, until
from tests.tiny import random_ids

STALL = 12
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


@pytest.fixture
def in_order(monkeypatch):
    """However slow the first server is to answer."""
    monkeypatch.setattr("jaxllm.api.rpc.roster._HEAD_START", 600)


@pytest.fixture(scope="module")
def victims(tiny_llama):
    flags = [*FLAGS, "--max-step-tokens=16", "--served-model-name=tiny", "--grace-period=0.1", "--no-speculate"]
    with ExitStack() as stack:
        options = {"module": "tests.serve.stalling_server", "STALL_AFTER": STALL}
        yield [stack.enter_context(counting_server(tiny_llama, *flags, **options)) for _ in range(2)]


@pytest.mark.parametrize(("index", "number"), [(0, signal.SIGSTOP), (0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_a_signal_in_mid_stream_changes_no_answer(victims, server, llm, in_order, index, number):
    victim, prompts = victims[index].ready(), ["The capital of France", "Hello", [5, 6]]
    options = {"seed": 7, "max_tokens": 40, "ignore_eos": True, "frequency_penalty": 0.5, "echo": True, "logprobs": 1}
    with jaxllm.Client([victim.address, server.address]) as client, ThreadPoolExecutor(1) as pool:
        before = client._status().load.generated_tokens
        many, stream = pool.submit(client.generate, prompts, **options), client.stream(prompts[0], **options)
        chunks = [next(stream)]
        until(lambda: client._status().load.generated_tokens >= before + 4 * STALL)
        with client.session() as session:
            victim.process.send_signal(number)
            chunks += stream
            with pytest.raises(jaxllm.Unavailable):
                session.forward([5])
        victim.process.send_signal(signal.SIGCONT)
        expected = llm.generate(prompts, **options)
        for ours, theirs in zip([join_chunks(chunks), *many.result()], [expected[0], *expected], strict=True):
            assert_same(ours, theirs)
        assert sum(bool(chunk.prompt_token_ids) for chunk in chunks) == 1


def test_a_standby_takes_over_once_it_has_loaded(tiny_llama, tmp_path):
    (loading := tmp_path / "loading").touch()
    with (
        counting_server(tiny_llama, LOAD_WHILE_EXISTS=loading) as standby,
        counting_server(tiny_llama) as first,
        jaxllm.Client([standby.address, first.address]) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        stream = client.stream([5], max_tokens=None, ignore_eos=True)
        ids = next(stream).token_ids
        first.stop()
        rest = pool.submit(
            lambda: next(True for chunk in stream if ids.extend(chunk.token_ids) or not loading.exists())
        )
        asked = len(standby.log)
        until(lambda: len(standby.log) > asked + 2)
        loading.unlink()
        assert rest.result() and ids == counted(1, len(ids)) and client._status().load.generated_tokens


class Scripted(inference_pb2_grpc.InferenceServicer):
    """Counts from 0. It refuses calls unless its `state` is serving, and starts to drain after `tokens` of a stream."""

    def __init__(self, state="serving", model="tiny", vocab_size=331, tokens=None, old=False, error=None):
        self.state, self.model, self.vocab_size, self.tokens = state, model, vocab_size, tokens
        self.old, self.error, self.requests = old, error, []
        self.server = grpc.server(ThreadPoolExecutor(16))
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Status(self, request, context):
        return pb.StatusResponse(state=self.state, model=self.model, runtime={"vocab_size": self.vocab_size})

    def GenerateStream(self, request, context):
        self.requests.append(request)
        if self.error:
            context.set_trailing_metadata([("jaxllm-code", self.error[1])])
            context.abort(self.error[0], "no")
        start, stop = 0 if self.old else len(request.resume.token_ids), request.sampling.max_tokens
        for token in range(start, stop):
            if token == self.tokens:
                self.drain(request, context)
            more = {"prompt_token_ids": [] if token else [9], "finish_reason": "length" * (token == stop - 1)}
            yield pb.GenerateResponse(token_ids=[token], resumed_tokens=start, **more)
        if stop == self.tokens:
            self.drain(request, context)

    def drain(self, request, context):
        self.state = "draining"
        context.abort(UNAVAILABLE, "the server is shutting down")

    Score = Embed = Tokenize = Detokenize = Forward = Backward = drain

    def Session(self, requests, context):
        self.drain(requests, context)


@pytest.fixture
def scripted():
    made = []
    yield lambda **script: made.append(Scripted(**script)) or made[-1]
    for one in made:
        one.server.stop(0)


def client_of(*servers, **options):
    return jaxllm.Client([server.address for server in servers], **options)


@pytest.fixture
def silent():
    """The address of a port that takes connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


HIDDEN = np.ones((2, 72), np.float32)
METHODS = {
    "chat": lambda model: model.chat([{"role": "user", "content": "Hi"}], max_tokens=3, seed=1).token_ids,
    "score": lambda model: [score.logprobs for score in model.score([[5, 6], [7, 8]])],
    "embeddings": lambda model: model.embeddings(["a", "b"]),
    "tokenize": lambda model: model.tokenize("Hello"),
    "detokenize": lambda model: len(model.detokenize([5, 6])),
    "forward": lambda model: model.forward(random_ids(3)),
    "backward": lambda model: model.backward(HIDDEN, HIDDEN),
    "session": lambda model: model.session().forward([5]),
}


@pytest.mark.parametrize("name", METHODS)
def test_every_method_fails_over(scripted, server, client, in_order, name):
    with client_of(first := scripted(tokens=0), server) as both:
        np.testing.assert_allclose(METHODS[name](both), METHODS[name](client), atol=1e-4)
    assert first.state == "draining"


def test_a_list_repeats_no_work_and_the_client_stays_where_it_went(scripted, in_order):
    first, second, steps = scripted(tokens=4), scripted(), []
    with client_of(first, second) as client:
        asks = [Ask(["a"], jaxllm.Sampling(max_tokens=count)) for count in (2, 4, 9, 9)]
        client._status()
        first.drain = lambda request, context: (
            until(lambda: len(first.requests) == 4) or Scripted.drain(first, request, context)
        )
        assert [one.token_ids for one in client._complete(asks, steps.append)] == [[*range(n)] for n in (2, 4, 9, 9)]
        assert steps == [1] * 4
        assert [(r.resume.token_ids, r.resume.prompt_token_ids) for r in second.requests] == [([0, 1, 2, 3], [9])] * 2
        assert {r.sampling.seed for r in second.requests} < {r.sampling.seed for r in first.requests}
        first.state = "serving"
        client.generate("a", max_tokens=1)
        assert (len(first.requests), len(second.requests)) == (4, 3)


def test_a_stream_goes_back_to_a_server_that_returns(scripted):
    first, second = scripted(tokens=2), scripted(state="loading", tokens=4)
    with client_of(first, second) as client:
        stream = client.stream("a", max_tokens=6)
        ids = [next(stream).token_ids for _ in range(2)]
        until(lambda: first.state == "draining")
        second.state = "serving"
        ids += [next(stream).token_ids for _ in range(2)]
        first.state, first.tokens = "serving", None
        assert ids + [chunk.token_ids for chunk in stream] == [[token] for token in range(6)]


def test_a_silent_address_does_not_hide_a_live_one(scripted, silent, monkeypatch):
    monkeypatch.setattr("jaxllm.api.rpc.connection._WATCHFUL", {"grpc.min_reconnect_backoff_ms": 10**7})
    monkeypatch.setattr("jaxllm.api.rpc.roster._STATUS_SECONDS", 10**4)
    with jaxllm.Client([silent, scripted().address]) as client:
        assert client.generate("a", max_tokens=2).token_ids == [0, 1]


def test_giving_up_names_the_reason_of_each_server(scripted, silent, in_order):
    reasons = {
        scripted(tokens=2): "is draining",
        scripted(old=True): "is too old to go on",
        scripted(model="other"): "serves 'other', not 'tiny'",
        scripted(vocab_size=5): "has a vocabulary of 5, not 331",
        scripted(error=(grpc.StatusCode.INVALID_ARGUMENT, "other_prompt")): "has another tokenizer",
    }
    ids = []
    with (
        jaxllm.Client([*(one.address for one in reasons), silent], failover_timeout=2) as client,
        pytest.raises(jaxllm.Unavailable, match="within failover_timeout") as caught,
    ):
        for chunk in client.stream("a", max_tokens=5):
            ids += chunk.token_ids
    assert ids == [0, 1] and silent in str(caught.value)
    assert [text for one, text in reasons.items() if f"{one.address} {text}" not in str(caught.value)] == []
    assert [len(one.requests) for one in reasons] == [1, 1, 0, 0, 1]


def test_a_loading_server_is_waited_for_longer_but_within_timeout(scripted):
    with (
        client_of(scripted(state="loading"), failover_timeout=1, timeout=1.5) as client,
        pytest.raises(jaxllm.Unavailable, match=r"within timeout: \S+ is loading"),
    ):
        client.generate("a")


@pytest.mark.parametrize(
    ("status", "error"),
    [("INVALID_ARGUMENT", "InvalidArgument"), ("RESOURCE_EXHAUSTED", "Overloaded"), ("INTERNAL", "JaxllmError")],
)
def test_other_errors_are_not_tried_again(scripted, in_order, status, error):
    first, second = scripted(error=(grpc.StatusCode[status], "code")), scripted()
    with client_of(first, second) as client, pytest.raises(getattr(jaxllm, error), match=r"^no$"):
        client.generate("a")
    assert (len(first.requests), second.requests) == (1, [])


def test_a_wrong_key_is_not_tried_again(parrot):
    with client_of(parrot, failover_timeout=10**4) as client, pytest.raises(jaxllm.InvalidArgument, match="API key"):
        client.generate("a")


def test_a_failure_cancels_the_rest_of_a_list_and_closing_cancels_a_stream(narrow_server):
    endless = {"max_tokens": None, "ignore_eos": True}
    with client_of(narrow_server) as client:
        with pytest.raises(jaxllm.InvalidArgument, match="id 331"):
            client.generate([[331], [5], [6]], **endless)
        next(stream := client.stream([5], **endless))
        stream.close()
        until(lambda: not (load := client._status().load).running + load.waiting)


def test_closing_the_client_ends_a_search(silent):
    client = jaxllm.Client([silent], failover_timeout=10**4)
    with ThreadPoolExecutor(1) as pool, pytest.raises(jaxllm.Unavailable, match="closed"):
        waiting = pool.submit(client.generate, ["a", "b"])
        until(lambda: client._connection._roster._waiting == 2)
        client.close()
        waiting.result()


def test_bad_arguments():
    for address, options, message in [
        ([], {}, "at least one"),
        (["localhost:1", 2], {}, "HOST:PORT"),
        (["localhost:1"], {"failover_timeout": -1}, "failover_timeout must be"),
        ("localhost:1", {"failover_timeout": 5}, "no effect with one address"),
    ]:
        with pytest.raises(jaxllm.InvalidArgument, match=message):
            jaxllm.Client(address, **options)


def test_a_command_takes_several_servers(scripted, server, in_order):
    flags = [f"--server={(first := scripted(tokens=0)).address}, {server.address}", "--failover-timeout=100"]
    result = CliRunner().invoke(chat, [*flags, "--max-tokens=2"], input="Hi\n", catch_exceptions=False)
    assert result.exit_code == 0 and first.state == "draining"
