"""An error in each dialect's shape."""

from typing import Any

from jaxllm.api.rpc.outcomes import statuses_of
from jaxllm.base.errors import JaxllmError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def openai_error(error: JaxllmError, status: int | None = None) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(status or statuses_of(error).http, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: JaxllmError, status: int | None = None) -> dict[str, Any]:
    """It has no code, so agents know by the first words when to shorten their history."""
    kind = _ANTHROPIC_TYPES.get(status or statuses_of(error).http, "invalid_request_error")
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}
