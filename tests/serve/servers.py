"""Starting servers, and asking them things that Client does not."""

import json
import os
import socket
import time
from contextlib import closing
from pathlib import Path

import grpc
import httpx
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.server import Server
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import ClientOptions
from jaxllm.serve.proto import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
ENDLESS = {"max_tokens": None, "ignore_eos": True}


def counting_server(*arguments, module="tests.serve.counting_server", **variables):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in variables.items()}
    return Server(*arguments, module=module, env=env)


def connect(server, start=b""):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=120)
    connection.sendall(start)
    return connection


def head(route, size):
    return b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (route.encode(), size)


def post(server, **body):
    """A connection on which a request was sent, and nothing is read."""
    chat = "messages" in body
    data = json.dumps({"max_tokens": 400_000, **({} if chat else {"prompt": [5]}), **body}).encode()
    return connect(server, head("/v1/chat/completions" if chat else "/v1/completions", len(data)) + data)


def load(server):
    with closing(Connection(server.address, ClientOptions())) as connection:
        return connection.call("Status", pb.StatusRequest()).load


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def until_load(server, **expected):
    until(lambda: all(getattr(now, name) == value for now in [load(server)] for name, value in expected.items()))


def health(server):
    """What gRPC and HTTP say."""
    with grpc.insecure_channel(server.address) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status
    reply = httpx.get(f"{server.url}/health", timeout=60)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status), reply.status_code, reply.json()["status"]
