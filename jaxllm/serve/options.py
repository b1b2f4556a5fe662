"""The options of a server."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxllm.api.rpc.options import DEFAULT_PORT, file_path, printable, seconds, secret_key
from jaxllm.base.declare import boolean, check_fields, integer, option, real, refuse
from jaxllm.base.errors import InvalidArgument

ARRAYS, HUB = "arrays", "hub"  # where callers' adapters may come from, beside folders


def _origins(name: str, value: Any) -> tuple[str, ...]:
    """As browsers send them: in lower case, with no slash, and without the default port."""
    origins = []
    for origin in (value,) if isinstance(value, str) else value:
        plain = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", str(origin).lower().removesuffix("/"))
        if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d+)?", plain, re.ASCII):
            raise refuse(name, "a scheme, a host and perhaps a port, such as http://localhost:3000, or *", origin)
        origins.append(plain)
    return tuple(origins)


def _collector(name: str, value: Any) -> str:
    """The URL may hold a password, so the message leaves it out."""
    if not isinstance(value, str) or not re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", value):
        raise InvalidArgument(f"{name} must be a URL such as http://localhost:4318")
    return value


def _adapter_places(name: str, value: Any) -> tuple[str, ...]:
    places = (value,) if isinstance(value, str) else tuple(value)
    for place in places:
        if place not in (ARRAYS, HUB) and not os.path.isdir(os.path.expanduser(place)):
            raise refuse(name, f"{ARRAYS}, {HUB} or a folder that exists", place)
    return places


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.", printable)
    port: int = option(DEFAULT_PORT, "The gRPC port; 0 takes a free one.", integer(0, 65535), int)
    http_port: int = option(8000, "The HTTP port; 0 takes a free one.", integer(0, 65535), int)
    http: bool = option(True, "Serve the HTTP routes and the page.", boolean, bool)
    served_model_name: str | None = option(None, "The model's name in requests. By default, --model.", printable)
    api_key: str | None = option(None, "The bearer token that requests need. By default, $JAXLLM_API_KEY.", secret_key)
    cors_origin: Sequence[str] = option((), "An origin whose web pages may call, or * for all.", _origins, list)
    allow_adapters_from: Sequence[str] = option(
        (), "Callers may remove adapters, and add them from here: arrays, hub, or a folder.", _adapter_places, list
    )
    tls_cert: str | None = option(None, "A PEM certificate chain, which puts TLS on both ports.", file_path)
    tls_key: str | None = option(None, "The PEM private key of --tls-cert.", file_path)
    max_queue: int = option(1024, "Most requests that wait; more are refused as overload.", integer(0), int)
    queue_timeout: float = option(300.0, "Seconds that a request may wait to start.", real(1e-3, 1e7), float)
    max_connections: int = option(4096, "Most connections on each port, if `ulimit -n` allows.", integer(32), int)
    max_message_mib: int = option(256, "The largest gRPC request. Only arrays need over 8.", integer(1, 256), int)
    grace_period: float = option(30.0, "Seconds that requests get to finish after SIGTERM.", seconds, float)
    otlp_endpoint: str | None = option(
        None, "An OpenTelemetry collector to send traces to. By default, $OTEL_EXPORTER_OTLP_ENDPOINT.", _collector
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key, and only one was given")
