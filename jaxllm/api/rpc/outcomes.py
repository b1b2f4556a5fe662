"""The ways in which a request can fail, and the status that each has in gRPC and in HTTP."""

from typing import NamedTuple

from grpc import StatusCode

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.options import MAX_REQUEST_BYTES
from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError, Overloaded, Unavailable

REQUEST_ID_KEY = "x-request-id"  # in a request's headers or metadata
INSTANCE_KEY = "jaxllm-instance"  # in a request's metadata: the only run of a server that may take it
PARAM_KEY, CODE_KEY = "jaxllm-param", "jaxllm-code"  # in the trailing metadata of a call that failed


class Unauthenticated(InvalidArgument):
    """The API key is missing or wrong."""

    code = "unauthenticated"


class Forbidden(InvalidArgument):
    """A web page of another origin made the request, or the operator has not allowed what it asks."""

    code = "origin_not_allowed"


class NotFound(InvalidArgument):
    """The request names a model that is not served here."""

    code = "model_not_found"


class TooLarge(InvalidArgument):
    """The request has more bytes than the limit."""

    code = "too_large"


class TooSlow(InvalidArgument):
    """The request did not arrive in time."""

    code = "too_slow"


class CallerLeft(JaxllmError):
    """The caller cancelled, hung up or reached its deadline."""

    code = "cancelled"


class Statuses(NamedTuple):
    grpc: StatusCode
    http: int


_STATUSES: dict[type, Statuses] = {
    InvalidArgument: Statuses(StatusCode.INVALID_ARGUMENT, 400),
    Unauthenticated: Statuses(StatusCode.UNAUTHENTICATED, 401),
    Forbidden: Statuses(StatusCode.PERMISSION_DENIED, 403),
    NotFound: Statuses(StatusCode.NOT_FOUND, 404),
    TooLarge: Statuses(StatusCode.INVALID_ARGUMENT, 413),
    TooSlow: Statuses(StatusCode.INVALID_ARGUMENT, 408),
    Overloaded: Statuses(StatusCode.RESOURCE_EXHAUSTED, 429),
    Unavailable: Statuses(StatusCode.UNAVAILABLE, 503),
    Aborted: Statuses(StatusCode.ABORTED, 409),
    CallerLeft: Statuses(StatusCode.CANCELLED, 499),
    JaxllmError: Statuses(StatusCode.INTERNAL, 500),
}


def statuses_of(error: JaxllmError) -> Statuses:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def error_for(status: StatusCode, message: str, param: str | None, code: str | None) -> JaxllmError:
    """The error that a server reported."""
    if status == StatusCode.RESOURCE_EXHAUSTED and not code and "larger than max" in message:  # gRPC's own refusal
        return TooLarge(f"{message}; send less at a time, or raise the server's --max-message-mib")
    kind = next((kind for kind, statuses in _STATUSES.items() if statuses.grpc == status), JaxllmError)
    if kind is JaxllmError:  # with no code it is not from jaxllm, and must not pass for the fault of one request
        code = code or status.name.lower()
    return kind(message, param=param or None, code=code)


def check_session_reply(reply: pb.SessionResponse) -> None:
    if reply.error_code:
        status = next(status for status in StatusCode if status.value[0] == reply.error_code)
        raise error_for(status, reply.error, reply.param, reply.code)


def check_size(size: int, limit: int = MAX_REQUEST_BYTES) -> None:
    if size > limit:
        raise TooLarge(f"the request has {size} bytes or more, and the limit is {limit}; send less at a time")
