"""The ways in which a request can fail, and the status that each has in gRPC and in HTTP."""

from typing import NamedTuple

from grpc import StatusCode

from jaxllm.api.rpc.options import MAX_REQUEST_BYTES
from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable

PARAM_KEY, CODE_KEY = "jaxllm-param", "jaxllm-code"  # in the trailing metadata of a call that failed


class Unauthenticated(InvalidArgument):
    """The API key is missing or wrong."""

    code = "unauthenticated"


class NotFound(InvalidArgument):
    """The request names a model that is not served here."""

    code = "model_not_found"


class TooLarge(InvalidArgument):
    """The request has more bytes than the limit."""

    code = "too_large"


class CallerLeft(JaxllmError):
    """The caller cancelled, hung up or reached its deadline."""

    code = "cancelled"


class Outcome(NamedTuple):
    grpc: StatusCode
    http: int


_OUTCOMES: dict[type, Outcome] = {
    InvalidArgument: Outcome(StatusCode.INVALID_ARGUMENT, 400),
    Unauthenticated: Outcome(StatusCode.UNAUTHENTICATED, 401),
    NotFound: Outcome(StatusCode.NOT_FOUND, 404),
    TooLarge: Outcome(StatusCode.INVALID_ARGUMENT, 413),
    Overloaded: Outcome(StatusCode.RESOURCE_EXHAUSTED, 429),
    Unavailable: Outcome(StatusCode.UNAVAILABLE, 503),
    Aborted: Outcome(StatusCode.ABORTED, 409),
    CallerLeft: Outcome(StatusCode.CANCELLED, 499),
    JaxllmError: Outcome(StatusCode.INTERNAL, 500),
}


def outcome_of(error: JaxllmError) -> Outcome:
    return next(_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES)


def error_for(status: StatusCode, message: str, param: str | None, code: str | None) -> JaxllmError:
    """The error that a server reported."""
    kind = next((kind for kind, outcome in _OUTCOMES.items() if outcome.grpc == status), JaxllmError)
    return kind(message, param=param or None, code=code)


def check_size(size: int, limit: int = MAX_REQUEST_BYTES) -> None:
    if size > limit:
        raise TooLarge(f"the request has {size} bytes or more, and the limit is {limit}; send less at a time")
