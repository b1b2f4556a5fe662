"""Traces, as a collector on loopback gets them, and the JSON log that points to them."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.proto import inference_pb2 as pb
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub
from jaxllm.serve.service import Service
from jaxllm.serve.spans import MAX_CHOICES
from jaxllm.serve.tracing import start_tracing
from tests.serve.servers import counting_server

PARENT, CALLER = "b7ad6b7169203331", 'mine", "outcome": "forged'


def traceparent(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled:02x}"}


def spans_in(exports):
    return [
        span for one in exports for part in one.resource_spans for scope in part.scope_spans for span in scope.spans
    ]


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def traced(tiny_llama, tmp_path_factory):
    """What a server exported and logged in its life. Its batches are so rare that only its exit sends any."""
    exports = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        config = tmp_path_factory.mktemp("traced") / "serve.yaml"
        config.write_text(f"log-format: json\notlp-endpoint: http://127.0.0.1:{collector.server_port}/\nmodel: other")
        flags = [f"--config={config}", "--served-model-name=tiny"]
        with counting_server(tiny_llama, *flags, OTEL_BSP_SCHEDULE_DELAY=600_000) as server:
            chat = {"messages": [{"role": "user", "content": "private words"}], "max_tokens": 5}
            with httpx.Client(base_url=server.ready().url.removesuffix('"}'), timeout=60) as http:
                reply = http.post("/v1/chat/completions", json=chat, headers=traceparent(1) | {"x-request-id": CALLER})
                http.post("/v1/chat/completions", json=chat | {"top_p": "private words"}, headers=traceparent(2))
                http.post("/v1/chat/completions", json=chat, headers=traceparent(3, sampled=False))
                http.post("/v1/chat/completions", json=chat | {"n": MAX_CHOICES + 1}, headers=traceparent(4))
                endless = {"prompt": [5], "max_tokens": 400_000, "stream": True}
                with http.stream("POST", "/v1/completions", json=endless, headers=traceparent(5)):
                    pass
                http.get("/private", headers={"traceparent": "garbage"})
                http.get("/readyz", headers=traceparent(7))
            with grpc.insecure_channel(server.address) as channel:
                request = pb.GenerateRequest(token_ids=[5, 6], sampling={"max_tokens": 3})
                InferenceStub(channel).Generate(request, metadata=[*traceparent(6).items()], timeout=60)
            server.wait_for("outcome=cancelled")
            server.process.terminate()
            assert server.wait() == 0
        collector.shutdown()

    def trace(number):
        spans = [span for span in spans_in(exports) if int.from_bytes(span.trace_id) == number]
        return sorted(spans, key=lambda span: span.kind != span.SPAN_KIND_SERVER)

    return SimpleNamespace(exports=exports, trace=trace, reply=reply, log=[json.loads(line) for line in server.log])


def test_a_request_continues_its_callers_trace_with_its_phases(traced):
    request, *phases = traced.trace(1)
    assert (request.name, request.parent_span_id.hex()) == ("POST /v1/chat/completions", PARENT)
    expected = {
        "jaxllm.request_id": traced.reply.headers["x-request-id"],
        "http.response.status_code": 200,
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "tiny",
        "gen_ai.usage.input_tokens": traced.reply.json()["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 5,
    }
    assert {name: attributes(request)[name] for name in expected} == expected
    assert [(span.name, span.parent_span_id) for span in phases] == [
        (name, request.span_id) for name in ("queue", "prompt", "decode")
    ]
    inner = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [request.start_time_unix_nano, *inner, request.end_time_unix_nano]
    assert moments == sorted(moments) and abs(moments[0] / 1e9 - time.time()) < 3600
    assert attributes(traced.exports[0].resource_spans[0].resource)["service.name"] == "jaxllm"


def test_an_rpc(traced):
    request, *phases = traced.trace(6)
    assert (request.name, request.parent_span_id.hex(), len(phases)) == ("jaxllm.v1.Inference/Generate", PARENT, 3)
    assert [attributes(request)[name] for name in ("rpc.status_code", "gen_ai.usage.output_tokens")] == ["OK", 3]


def test_requests_that_fail_or_are_left(traced):
    (refused,) = traced.trace(2)
    assert attributes(refused)["http.response.status_code"] == 400 and not refused.status.code
    left, *phases = traced.trace(5)
    assert [attributes(left)[name] for name in ("jaxllm.outcome", "http.response.status_code")] == ["cancelled", 200]
    assert [span.name for span in phases] == ["queue", "run"]
    (lost,) = (span for span in spans_in(traced.exports) if span.name == "HTTP")
    assert not lost.parent_span_id


def test_what_is_left_out(traced):
    assert traced.trace(3) == traced.trace(7) == []
    assert len(traced.trace(4)) == 1 + 3 * MAX_CHOICES
    assert "private" not in str(traced.exports) + str(traced.log)


def test_a_requests_line_has_its_fields_and_its_span(traced):
    (line,) = (line for line in traced.log if line.get("request_id") == traced.reply.headers["x-request-id"])
    span = traced.trace(1)[0]
    assert (line["trace_id"], line["span_id"]) == (span.trace_id.hex(), span.span_id.hex())
    names = ("level", "method", "outcome", "caller_request_id", "completion_tokens")
    assert [line[name] for name in names] == ["INFO", "/v1/chat/completions", "ok", CALLER, 5]


def test_the_standard_variables_export_by_grpc(monkeypatch):
    exports = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    async def call_while_loading():
        service = Service("tiny", ServerOptions(), list)
        with pytest.raises(Unavailable), service.call("Generate", {}) as call:
            call.check_open()
        service.spans.close()

    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), collector := grpc.server(ThreadPoolExecutor(1)))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    collector.start()
    try:
        asyncio.run(call_while_loading())
    finally:
        collector.stop(None)
    (span,) = spans_in(exports)
    assert (span.status.code, attributes(span)["error.type"]) == (span.status.STATUS_CODE_ERROR, "unavailable")
    assert attributes(exports[0].resource_spans[0].resource)["service.name"] == "mine"


def test_without_the_extra(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "jaxllm.serve.spans")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert start_tracing(None, "tiny") is None
    with pytest.raises(InvalidArgument, match=r"--otlp-endpoint asks for traces.*jaxllm\[otel\]"):
        start_tracing("http://collector.example", "tiny")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.example")
    assert start_tracing(None, "tiny") is None and "OTEL_EXPORTER_OTLP_ENDPOINT asks for traces" in caplog.text
    caplog.clear()
    for name, value in (("OTEL_SDK_DISABLED", "True"), ("OTEL_TRACES_EXPORTER", "none")):
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            assert start_tracing(None, "tiny") is None and not caplog.text


def test_nothing_is_imported_while_it_is_off():
    script = "import sys, jaxllm.cli.serve, jaxllm.serve.server, jaxllm.serve.tracing as tracing\n"
    script += "tracing.start_tracing(None, 'tiny'); assert 'opentelemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
