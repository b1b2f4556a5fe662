"""Keeps a download's secrets out of errors and logs.

A URL may hold a password or a signature, and the hub redirects to signed ones. A store's reply may quote them, or name
accounts. HTTP libraries put all of these in their errors and log lines, so none of their text is passed on as it is.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxllm.base.errors import JaxllmError

_HUB_LOGGERS = ("huggingface_hub.utils._http", "huggingface_hub.file_download")
_CLIENT_LOGGERS = ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "http2", "proxy", "socks")))


class _Requests(threading.local):
    under_way = 0  # in this thread; the rest of the program's requests are logged as ever


_requests = _Requests()


@contextmanager
def discreetly(explain: Callable[[Exception], JaxllmError]) -> Iterator[None]:
    """For a block that makes requests. A library's error is replaced by `explain`'s, which is chained to nothing."""
    _requests.under_way += 1
    try:
        yield
    except Exception as error:
        ours = error if isinstance(error, JaxllmError) else explain(error)
        try:
            raise ours from None
        finally:
            ours.__context__ = None  # `from None` only hides it, and error reporters look
    finally:
        _requests.under_way -= 1


def _censor(record: logging.LogRecord) -> bool:
    """Of our own requests, only huggingface_hub's warnings are logged, and none with a URL."""
    if not _requests.under_way:
        return True
    if record.name not in _HUB_LOGGERS or record.levelno < logging.WARNING:
        return False
    if "://" in (message := record.getMessage()):
        status = re.match(r"HTTP Error (\d+)", message)
        record.msg, record.args = f"The hub answers HTTP {status[1]}." if status else "A request to the hub failed.", ()
    return True


for _name in (*_HUB_LOGGERS, *_CLIENT_LOGGERS):
    logging.getLogger(_name).addFilter(_censor)
