"""The errors that jaxllm raises, in a script and through a client alike."""

import copy
import logging
from typing import Self

log = logging.getLogger(__name__)


class JaxllmError(Exception):
    """The base of every error that jaxllm raises on purpose.

    `param` is the argument or field at fault, if one is. `code` names the cause, for programs. Each class has its own,
    which an error may replace with a narrower one.
    """

    code = "error"

    def __init__(self, *args: object, param: str | None = None, code: str | None = None) -> None:
        super().__init__(*args)
        self.param, self.code = param, code or self.code

    def copy(self) -> Self:
        """Raise this where several callers get one error, which would otherwise collect all their tracebacks."""
        return copy.copy(self)


class InvalidArgument(JaxllmError, ValueError):
    """An argument, request or model file is wrong. Trying again unchanged will not help."""

    code = "invalid"


class OutOfMemory(InvalidArgument):
    """The options ask for more memory than there is."""

    code = "out_of_memory"

    def without_frames(self) -> Self:
        """It and its causes let go of their tracebacks, and so of the arrays that those hold."""
        error: BaseException | None = self
        while error:
            error.__traceback__, error = None, error.__cause__ or error.__context__
        return self


class Overloaded(JaxllmError):
    """The queue is full, or the request waited in it too long. Try again later."""

    code = "overloaded"


class Unavailable(JaxllmError):
    """The engine, the server or the hub cannot be reached or has stopped."""

    code = "unavailable"


class Aborted(Unavailable):
    """A session lost its KV cache, which cannot be rebuilt from tokens. Open a new one."""

    code = "aborted"


def as_jaxllm_error(error: Exception) -> JaxllmError:
    """What a request's caller is told of an exception. Only ours are worded for callers; the log gets the others."""
    if isinstance(error, JaxllmError):
        return error
    log.error("a request met a bug", exc_info=error)
    return JaxllmError(f"internal error ({type(error).__name__}); the log has the details")
