"""Callers who hold connections, stall or hang up leave the server to the others."""

import asyncio
import json
import select
import socket
from contextlib import ExitStack

import grpc
import httpx
import pytest

import jaxllm
from jaxllm.serve.proto import inference_pb2 as pb
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub
from jaxllm.serve.resources import MAX_UPLOAD_BYTES, Door, connection_limit
from tests.serve.counting_server import counted
from tests.serve.servers import connect, counting_server, head, load, post, until, until_load

LOOPS = (
    "{% if messages[0].content == 'loop' %}"
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% endif %}{{ messages[0].content }}"
)
LOOP = [{"role": "user", "content": "loop"}]


@pytest.fixture(scope="module")
def server(tiny_llama):
    connection_limit(2048)  # for this process's own sockets
    with counting_server(tiny_llama, "--chat-template", LOOPS, OPEN_FILES=1024) as started:
        yield started.ready()
        assert "Traceback" not in "".join(started.log)


def both_ports_answer(server):
    body = {"prompt": [5], "max_tokens": 2, "return_token_ids": True}
    reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).raise_for_status()
    with jaxllm.Client(server.address, timeout=60) as client:
        return reply.json()["choices"][0]["token_ids"] == client.generate([5], max_tokens=2).token_ids == counted(1, 2)


def answered(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(0)}
    return [connection for connection in connections if connection.fileno() in ready]


def test_idle_connections_make_room_and_a_stream_keeps_its_own(server):
    assert server.wait_for(r"each port takes at most (\d+) connections")[1] == "384"
    with ExitStack() as stack:
        stack.enter_context(post(server, stream=True))
        until_load(server, running=1)
        idle = [stack.enter_context(connect(server)) for _ in range(1100)]
        assert both_ports_answer(server)
        assert idle[0].recv(1) == b"" and len(answered(idle)) >= 1100 - 384 and not answered(idle[-1:])
        until_load(server, running=1)
    until_load(server, running=0)


def test_silent_connections_to_the_grpc_port_leave_the_http_port_its_descriptors(server):
    host, port = server.address.split(":")
    with ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(socket.create_connection((host, int(port)), timeout=120))
        assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200
    with grpc.insecure_channel(server.address) as channel:
        assert InferenceStub(channel).Status(pb.StatusRequest(), wait_for_ready=True, timeout=120).state == "serving"


def test_past_the_limit_of_requests_in_progress_a_caller_is_told(server):
    with ExitStack() as stack:
        for _ in range(384 - 16):
            stack.enter_context(post(server))
        until(lambda: (now := load(server)).running + now.waiting == 384 - 16)
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=60)
        assert reply.status_code == 429 and "which is the limit" in reply.text
        assert httpx.get(f"{server.url}/health", timeout=60).status_code == 200
    until_load(server, running=0, waiting=0)


def test_stalled_uploads_hold_only_so_many_bytes(server):
    size, count = 2**23, 20
    with ExitStack() as stack:
        start = head("/v1/completions", size) + b" " * (size - 1)
        stalled = [stack.enter_context(connect(server, start)) for _ in range(count)]
        until(lambda: len(answered(stalled)) >= count - MAX_UPLOAD_BYTES // size)
        assert {connection.recv(12) for connection in answered(stalled)} == {b"HTTP/1.1 429"}
        assert both_ports_answer(server)


def test_grpc_calls_that_never_send_their_request_hold_up_nobody(server):
    with grpc.insecure_channel(server.address) as channel, ExitStack() as stack:
        receiver, sender = socket.socketpair()
        stack.enter_context(receiver)
        rpc = channel.stream_unary("/jaxllm.v1.Inference/Generate")
        calls = [rpc.future(iter(lambda: receiver.recv(1), b"")) for _ in range(40)]
        with sender:
            assert both_ports_answer(server)
            assert not any(call.done() for call in calls)
        assert {call.code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_the_door_lets_few_in_and_the_newest_first():
    async def run():
        door, inside = Door(2, 3600), []

        async def stay(number):
            async with door.place():
                inside.append(number)
                await asyncio.Event().wait()

        async def settle():
            for _ in range(5):
                await asyncio.sleep(0)

        callers = [asyncio.create_task(stay(number)) for number in range(5)]
        await settle()
        assert inside == [0, 1]
        for leaver in (4, 0):
            callers[leaver].cancel()
        await settle()
        assert inside == [0, 1, 3]

    asyncio.run(run())


def test_the_callers_request_id_is_logged_as_text_beside_ours(server):
    headers = {"x-request-id": 'mine" outcome=bad'}
    reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": [5]}, headers=headers, timeout=60)
    line = server.wait_for(f"request={reply.headers['x-request-id']} .* caller_request=(.*)\n")
    assert json.loads(line[1]) == headers["x-request-id"]
    with grpc.insecure_channel(server.address) as channel:
        request = pb.GenerateRequest(token_ids=[5], sampling={"max_tokens": 1})
        ours = InferenceStub(channel).Generate(request, metadata=[("x-request-id", "a" * 999)]).request_id
    server.wait_for(f'request={ours} .* caller_request="a{{200}}"\n')


def test_a_template_that_loops_ends_with_its_callers_and_with_the_server(server):
    """The last test here, since it stops the server."""
    before = len(server.log)
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(post(server, messages=LOOP))
        assert both_ports_answer(server)
        with jaxllm.Client(server.address, timeout=60) as client:
            assert client.chat([{"role": "user", "content": "a"}], max_tokens=1).token_ids == counted(1, 1)
    until(lambda: "".join(server.log[before:]).count("chat/completions outcome=cancelled") == 6)
    with post(server, messages=LOOP) as waiting:
        assert both_ports_answer(server)
        server.process.terminate()
        assert server.wait() == 0
        assert b"the chat template did not finish in 5 s" in waiting.makefile("rb").read()
