"""OpenTelemetry spans. A call's are made when it ends, from the times that the engine keeps anyway."""

import time
from collections.abc import Iterator
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jaxllm.api.rpc.connection import INFERENCE
from jaxllm.api.rpc.outcomes import statuses_of
from jaxllm.base.version import VERSION
from jaxllm.serve.call import Call
from jaxllm.serve.record import Record

MAX_CHOICES = 16  # of one call, that get spans for their phases

_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/v1/completions", "Generate", "GenerateStream"), "text_completion"),
    **dict.fromkeys(("/v1/embeddings", "Embed"), "embeddings"),
}
# By field of a Usage.
_USAGE = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


class Spans:
    """A thread sends them in batches, and drops them if the collector does not keep up."""

    def __init__(self, endpoint: str | None, over_grpc: bool, model: str) -> None:
        ours = Resource.create({"service.name": "jaxllm", "service.version": VERSION})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint, over_grpc)))
        self._tracer = self._provider.get_tracer("jaxllm", VERSION)
        self._model = model

    def add(self, record: Record, call: Call | None) -> dict[str, str]:
        """Returns the ids, for the log."""
        epoch, ended = time.time() - time.monotonic(), record.began + record.seconds

        def clock(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        name, attributes = _protocol(record)
        parent = TraceContextTextMapPropagator().extract(record.headers, Context())
        attributes |= self._work(record, call)
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=clock(record.began))
        if record.failure and statuses_of(record.failure()).http >= 500:  # the others are not the server's fault
            span.set_attribute("error.type", record.outcome)
            span.set_status(StatusCode.ERROR)
        if call and span.is_recording():
            within = set_span_in_context(span)
            for index, phase, start, end in _phases(call, ended):
                part = self._tracer.start_span(
                    phase, within, attributes={"jaxllm.choice": index}, start_time=clock(start)
                )
                part.end(clock(end))
        span.end(clock(ended))
        ids = span.get_span_context()
        return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"}

    def close(self) -> None:
        """Send the rest."""
        self._provider.shutdown()

    def _work(self, record: Record, call: Call | None) -> dict[str, Any]:
        attributes: dict[str, Any] = {"jaxllm.request_id": record.id, "jaxllm.outcome": record.outcome}
        if record.caller_id:
            attributes["jaxllm.caller_request_id"] = record.caller_id
        if operation := _OPERATIONS.get(record.method):
            attributes |= {"gen_ai.operation.name": operation, "gen_ai.provider.name": "jaxllm"}
            attributes["gen_ai.request.model"] = self._model
        if call and record.finished:
            attributes |= {name: record.tokens(kind) for kind, name in _USAGE.items()}
            attributes["gen_ai.response.time_to_first_chunk"] = record.first_token
            attributes["gen_ai.response.finish_reasons"] = [call.endings[index][0] for index in sorted(call.endings)]
        return attributes


def _exporter(endpoint: str | None, over_grpc: bool) -> SpanExporter:
    if over_grpc:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as by_grpc

        return by_grpc.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as by_http

    return by_http.OTLPSpanExporter(endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")


def _protocol(record: Record) -> tuple[str, dict[str, Any]]:
    """The span's name, and the attributes of HTTP or gRPC."""
    statuses = statuses_of(record.failure()) if record.failure else None
    if not (http := record.http):
        name, status = f"{INFERENCE.full_name}/{record.method}", statuses.grpc.name if statuses else "OK"
        return name, {"rpc.system.name": "grpc", "rpc.method": name, "rpc.status_code": status}
    if not record.method.startswith("/"):  # its verb and its path are whatever the caller wrote
        return "HTTP", {"url.scheme": http.scheme}
    code = statuses.http if statuses and not http.answering else 200
    route = {"http.request.method": http.verb, "http.route": record.method, "url.scheme": http.scheme}
    return f"{http.verb} {record.method}", route | {"http.response.status_code": code}


def _phases(call: Call, ended: float) -> Iterator[tuple[int, str, float, float]]:
    """Only a generation that reached its end says when its first token came. Other requests just `run`."""
    for index, request in enumerate(call.requests[:MAX_CHOICES]):
        arrived = request.arrived
        if index in call.endings:
            timing = call.endings[index][1]
            yield index, "queue", arrived, arrived + timing.queued
            yield index, "prompt", arrived + timing.queued, arrived + timing.first_token
            yield index, "decode", arrived + timing.first_token, arrived + timing.total
        else:
            started = min(request.started or ended, ended)
            yield index, "queue", arrived, started
            if started < ended:
                yield index, "run", started, ended
