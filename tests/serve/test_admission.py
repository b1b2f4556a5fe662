"""One request runs at a time, and one that never ends holds the place, so the queue can be arranged at leisure."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import httpx
import pytest

import jaxllm
from jaxllm.cli.main import main
from jaxllm.serve.proto import inference_pb2 as pb
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub
from tests.serve.counting_server import counted
from tests.serve.servers import ENDLESS, counting_server, load, post, until, until_load


@pytest.fixture
def server(narrow_server):
    return narrow_server


@pytest.fixture
def client(server):
    with jaxllm.Client(server.address) as connected:
        yield connected
    until_load(server, running=0, waiting=0, kv_tokens_used=0)


@contextmanager
def occupied(client):
    with closing(client.stream([5], **ENDLESS)) as chunks:
        next(chunks)
        yield


def test_priority_then_arrival_and_a_full_queue(server, client):
    with ThreadPoolExecutor(4) as pool:
        with occupied(client):
            futures = []
            for length, priority in enumerate([5, 0, 5, -1], 101):
                futures.append(pool.submit(client.generate, [5] * length, max_tokens=3, priority=priority))
                until_load(server, waiting=len(futures))
            with pytest.raises(jaxllm.Overloaded, match="max_queue is 4"):
                client.generate([5])
            reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "stream": True}, timeout=60)
            assert (reply.status_code, reply.json()["error"]["type"]) == (429, "rate_limit_error")
        assert [future.result().token_ids for future in futures] == [counted(n, 3) for n in range(101, 105)]
    # The requests differ in length, and the log has them in the order that they ended.
    lines = [server.wait_for(f".* prompt_tokens={length} .*\n")[0] for length in (104, 102, 101, 103)]
    assert lines == sorted(lines, key=server.log.index)


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_caller_leaves(server, client, stream):
    with post(server, stream=stream):
        until_load(server, running=1)
        with post(server, stream=stream, n=2):
            until_load(server, waiting=2)
        until_load(server, running=1, waiting=0)


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_a_grpc_caller_leaves(server, client, method):
    request = pb.GenerateRequest(token_ids=[5], sampling={"max_tokens": -1})
    with grpc.insecure_channel(server.address) as channel:
        rpc = getattr(InferenceStub(channel), method)
        start = getattr(rpc, "future", rpc)
        running = start(request)
        until_load(server, running=1)
        waiting = start(request)
        until_load(server, waiting=1)
        waiting.cancel()
        until_load(server, running=1, waiting=0)
        running.cancel()
        until_load(server, running=0)


def test_a_deadline_frees_the_request(server, client):
    with jaxllm.Client(server.address, timeout=0.3) as hasty:
        with pytest.raises(jaxllm.Unavailable, match=r"timeout of 0\.3 s"):
            hasty.generate([5], **ENDLESS)
        until_load(server, running=0)


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(server, client):
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.address, narrow) as channel:
        before = load(server).steps
        request = pb.GenerateRequest(token_ids=[5], sampling={"max_tokens": 600, "logprobs": 20})
        stalled = InferenceStub(channel).GenerateStream(request)
        until(lambda: load(server).steps > before)
        assert client.generate([5], max_tokens=2).token_ids == counted(1, 2)  # it ran after the stalled one
        replies = list(stalled)
    assert [token for reply in replies for token in reply.token_ids] == counted(1, 600)
    assert sum(len(reply.top_logprobs) for reply in replies) == 600
    assert len(replies) < 600


def test_a_whole_reply_is_held_until_it_has_been_read(server, client):
    def ended():
        return sum("method=Detokenize" in line for line in server.log)

    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        before, request = ended(), pb.DetokenizeRequest(token_ids=[300] * 200_000)
        unread = channel.unary_stream("/jaxllm.v1.Inference/Detokenize")(request.SerializeToString())
        unread.initial_metadata()  # which comes with the start of the reply
        client.generate([5], max_tokens=20)
        assert ended() == before
        assert pb.DetokenizeResponse.FromString(*unread).text == client.detokenize([300]) * 200_000
    until(lambda: ended() == before + 2)


def test_the_status_command(server, client, capsys):
    with occupied(client):
        for flags in ([], ["--json"]):
            with pytest.raises(SystemExit, match="0"):
                main(["status", server.address, *flags])
    *text, last = capsys.readouterr().out.splitlines()
    assert "requests      1 running of at most 1, 0 waiting" in text
    assert "worker        'a': online, 2 devices, 2.0 GiB, layers 1 to 3" in text
    assert server.metrics()["jaxllm_worker_layers"] == 3
    status = json.loads(last)
    assert (status["state"], status["runtime"]["mesh"], status["load"]["waiting"]) == ("serving", "1x1", 0)


def test_the_queue_timeout(tiny_llama):
    with counting_server(tiny_llama, "--max-running=1", "--queue-timeout=0.5") as server:
        server.ready()
        with jaxllm.Client(server.address) as client, occupied(client):
            with pytest.raises(jaxllm.Overloaded, match=r"waited 0\.5 s"):
                client.generate([5])
            reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "stream": True}, timeout=60)
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
