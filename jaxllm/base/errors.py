"""The errors that jaxllm raises, in a script and through a client alike."""


class JaxllmError(Exception):
    """The base of every error that jaxllm raises on purpose."""


class InvalidArgument(JaxllmError, ValueError):
    """An argument, request or model file is wrong. Trying again unchanged will not help."""


class Overloaded(JaxllmError):
    """The queue is full, or the request waited in it too long. Try again later."""


class Unavailable(JaxllmError):
    """The engine, the server or the hub cannot be reached or has stopped."""


class Aborted(Unavailable):
    """A session lost its KV cache, which cannot be rebuilt from tokens. Open a new one."""
