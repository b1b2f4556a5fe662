"""The options of a connection to a server, and the limits and checks that both sides know."""

import os
import re
from dataclasses import dataclass
from typing import Any

from jaxllm.base.declare import boolean, check_fields, option, real, refuse
from jaxllm.base.errors import InvalidArgument

DEFAULT_PORT = 50051
MAX_MESSAGE_BYTES = 256 * 2**20  # of any gRPC message
MAX_REQUEST_BYTES = 8 * 2**20  # of a request made of text or token ids, on either port
CARRY_ARRAYS = ("Forward", "Backward", "Session", "AddAdapter")  # the RPCs that are not of that kind
PING_MS = 1000  # between the pings of a client that has other servers to go to
LOADING_PATIENCE = 10  # times failover_timeout

seconds = real(0, 1e7)


def printable(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or not text.isprintable():
        raise refuse(name, "a non-empty string", value)
    return text


def file_path(name: str, value: Any) -> str:
    return os.path.expanduser(printable(name, value))


def secret_key(name: str, value: Any) -> str:
    """The value is a secret, so the message leaves it out."""
    if not isinstance(value, str) or not re.fullmatch(r"[ -~]{1,4096}", key := value.strip()):
        raise InvalidArgument(f"{name} must be 1 to 4096 printable ASCII characters")
    return key


def key_from_environment() -> dict[str, Any]:
    """The commands' default for --api-key."""
    return {"api_key": key} if (key := os.environ.get("JAXLLM_API_KEY")) else {}


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    api_key: str | None = option(None, "The server's API key. By default, $JAXLLM_API_KEY.", secret_key)
    timeout: float | None = option(None, "Seconds that the server gets for each request.", seconds, float)
    tls: bool = option(False, "Connect with TLS.", boolean, bool)
    ca_file: str | None = option(
        None, "PEM certificates to trust in place of the usual ones. Implies --tls.", file_path
    )

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class FailoverOptions(ClientOptions):
    failover_timeout: float = option(
        60.0,
        f"With several servers: seconds to look for one that works, or {LOADING_PATIENCE} times that while one loads.",
        real(1, 1e7),
        float,
    )
