"""The ways in which a request can fail, and what each is called in the log, in gRPC and in HTTP."""

from typing import NamedTuple

from grpc import StatusCode

from jaxllm.api.rpc.options import MAX_REQUEST_BYTES
from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable


class Unauthenticated(InvalidArgument):
    """The API key is missing or wrong."""


class NotFound(InvalidArgument):
    """The request names a model that is not served here."""


class TooLarge(InvalidArgument):
    """The request has more bytes than the limit."""


class CallerLeft(JaxllmError):
    """The caller cancelled, hung up or reached its deadline."""


class Outcome(NamedTuple):
    label: str
    grpc: StatusCode
    http: int


_OUTCOMES: dict[type, Outcome] = {
    InvalidArgument: Outcome("invalid", StatusCode.INVALID_ARGUMENT, 400),
    Unauthenticated: Outcome("unauthenticated", StatusCode.UNAUTHENTICATED, 401),
    NotFound: Outcome("model_not_found", StatusCode.NOT_FOUND, 404),
    TooLarge: Outcome("too_large", StatusCode.INVALID_ARGUMENT, 413),
    Overloaded: Outcome("overloaded", StatusCode.RESOURCE_EXHAUSTED, 429),
    Unavailable: Outcome("unavailable", StatusCode.UNAVAILABLE, 503),
    Aborted: Outcome("aborted", StatusCode.ABORTED, 409),
    CallerLeft: Outcome("cancelled", StatusCode.CANCELLED, 499),
    JaxllmError: Outcome("error", StatusCode.INTERNAL, 500),
}


def outcome_of(error: JaxllmError) -> Outcome:
    return next(_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES)


def error_for(code: StatusCode) -> type[JaxllmError]:
    return next((kind for kind, outcome in _OUTCOMES.items() if outcome.grpc == code), JaxllmError)


def check_size(size: int, limit: int = MAX_REQUEST_BYTES) -> None:
    if size > limit:
        raise TooLarge(f"the request has {size} bytes or more, and the limit is {limit}; send less at a time")
