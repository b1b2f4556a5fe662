"""Whether to trace, by a flag or by OpenTelemetry's variables. None of its packages is imported until then."""

import logging
import os
from typing import TYPE_CHECKING

from jaxllm.base.errors import InvalidArgument

if TYPE_CHECKING:
    from jaxllm.serve.spans import Spans

log = logging.getLogger(__name__)

_SWITCHES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_TRACES_EXPORTER")


def start_tracing(endpoint: str | None, model: str) -> "Spans | None":
    """A host's variables may be meant for other programs, so only the flag makes it an error to have no traces."""
    try:
        return _start(endpoint, cause, model) if (cause := _asked_by(endpoint)) else None
    except InvalidArgument as error:
        if endpoint:
            raise
        log.warning("there will be no traces: %s", error)
        return None


def _start(endpoint: str | None, cause: str, model: str) -> "Spans":
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf", "grpc"):
        raise InvalidArgument(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, got {protocol!r}")
    try:
        from jaxllm.serve.spans import Spans

        return Spans(endpoint, protocol == "grpc", model)
    except ImportError as error:
        raise InvalidArgument(
            f"{cause} asks for traces, but {error.name} is missing; install jaxllm[otel], or set OTEL_SDK_DISABLED=true"
        ) from None
    except ValueError as error:
        raise InvalidArgument(f"an OTEL_ variable is wrong: {error}") from None


def _asked_by(endpoint: str | None) -> str | None:
    if _variable("OTEL_SDK_DISABLED") == "true":
        return None
    if endpoint:
        return "--otlp-endpoint"
    exporters = _variable("OTEL_TRACES_EXPORTER") or "otlp"
    if "otlp" in exporters.replace(",", " ").split():
        return next(filter(_variable, _SWITCHES), None)
    if exporters != "none":
        log.warning("OTEL_TRACES_EXPORTER is %r, but traces are sent only by otlp; there will be none", exporters)
    return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
