import asyncio
import socket
from concurrent.futures import Future
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import jaxllm
from jaxllm.serve.grpc_server import GrpcServer
from jaxllm.serve.http_server import HttpServer
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.service import Service
from tests.serve.servers import ENDLESS, counting_server


def probes(address, url):
    """Whether it is live and whether it is ready, on which both ports must agree."""
    with grpc.insecure_channel(address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        replies = [check(health_pb2.HealthCheckRequest(service=name), timeout=60) for name in ("liveness", "readiness")]
    answers = [reply.status == reply.SERVING for reply in replies]
    codes = [httpx.get(url + path, timeout=60).status_code for path in ("/livez", "/readyz")]
    assert codes == [200 if good else 503 for good in answers]
    return answers


def test_live_throughout_and_ready_only_while_serving(tiny_llama, tmp_path):
    (gate := tmp_path / "gate").touch()
    with counting_server(tiny_llama, "--grace-period=500", "--api-key=key", LOAD_WHILE_EXISTS=gate) as server:
        assert probes(server.address, server.url) == [True, False]
        gate.unlink()
        assert probes(server.ready().address, server.url) == [True, True]
        with jaxllm.Client(server.address, api_key="key") as client:
            next(endless := client.stream([5], **ENDLESS))
            server.process.terminate()
            server.wait_for("draining")
            assert probes(server.address, server.url) == [True, False]
            endless.close()
        assert server.wait() == 0


def test_a_cluster_that_lacks_workers_is_live_and_a_stopped_engine_is_not():
    async def run():
        service = Service("tiny", options := ServerOptions(port=0), list)
        service.engine = engine = SimpleNamespace(refusal=jaxllm.Unavailable("no workers"), stopped=Future())
        rpc = GrpcServer(service, "127.0.0.1", options)
        http = HttpServer(service, socket.create_server(("127.0.0.1", 0)), "127.0.0.1", options)
        await rpc.start()
        try:
            assert await asyncio.to_thread(probes, rpc.address, http.url) == [True, False]
            engine.refusal = None
            engine.stopped.set_result(jaxllm.Unavailable("the engine stopped"))
            await rpc.report(service.ready)
            assert await asyncio.to_thread(probes, rpc.address, http.url) == [False, False]
        finally:
            await asyncio.gather(rpc.stop(1), http.stop(1))

    asyncio.run(run())


@pytest.mark.parametrize(
    ("verb", "path", "headers", "status", "logged"),
    [
        ("POST", "/v1/completions", {"x-api-key": "key"}, 400, "/v1/completions outcome=invalid"),
        ("POST", "/v1/messages", {}, 401, "/v1/messages outcome=unauthenticated"),
        ("GET", "/v1/models", {"x-api-key": "key"}, 200, "/v1/models outcome=ok"),
        ("GET", "/v1/models/other", {"x-api-key": "key"}, 404, "/v1/models outcome=model_not_found"),
        ("GET", "/nowhere", {}, 404, "other outcome=invalid"),
        ("GET", "/v1/completions", {}, 405, "other outcome=invalid"),
        ("GET", "/v1/models", {"origin": "http://elsewhere.example"}, 403, "other outcome=origin_not_allowed"),
    ],
)
def test_an_error_has_the_id_of_its_line_in_the_log(parrot, verb, path, headers, status, logged):
    reply = httpx.request(verb, parrot.url + path, headers=headers, timeout=60)
    assert reply.status_code == status and reply.headers["request-id"] == reply.headers["x-request-id"]
    parrot.wait_for(f"request={reply.headers['x-request-id']} method={logged} ")
