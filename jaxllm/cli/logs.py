"""The log of a command, on standard error: as text, or as one JSON object a line."""

import importlib
import io
import json
import logging
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import click

from jaxllm.base.declare import check_fields, one_of, option

log = logging.getLogger("jaxllm")


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_format: str = option("text", "text, or json for one object a line.", one_of("text", "json"))

    def __post_init__(self) -> None:
        check_fields(self)

    def apply(self) -> None:
        if self.log_format == "json":
            log_as_json()


class _Stderr(logging.Handler):
    """Looks standard error up at each line, so that a progress bar can keep the lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def log_as_text() -> None:
    if not log.handlers:
        handler = _Stderr()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


class _Json(logging.Formatter):
    """Adds what a call gives as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Unsent(threading.local):
    text = ""


class _Printed(io.TextIOBase):
    """Stands in for standard error, for what libraries print. It is no terminal, so nothing draws a bar on it."""

    encoding = "utf-8"

    def __init__(self, handler: logging.StreamHandler) -> None:
        self._handler, self._unsent = handler, _Unsent()

    def fileno(self) -> int:
        return self._handler.stream.fileno()

    def write(self, text: str) -> int:
        self._unsent.text += text
        if text.endswith("\n") and not sys.exception():  # a traceback comes in pieces, and then a flush
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._unsent.text = self._unsent.text.strip(), ""
        if text:
            level = logging.ERROR if "Traceback (most recent call last)" in text else logging.WARNING
            line = self._handler.format(logging.LogRecord("stderr", level, "", 0, text, None, None))
            self._handler.stream.write(line + "\n")  # not by `emit`, which reports its own failures here
            self._handler.flush()


def log_as_json() -> None:
    """For all that Python writes to standard error, in this process and those that it forks."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json())
    logging.root.handlers = [handler]
    sys.stderr = _Printed(handler)
    importlib.import_module("huggingface_hub.utils.logging")  # which adds a handler that would repeat each line
    for logger in (log, logging.getLogger("huggingface_hub")):
        logger.handlers, logger.propagate = [], True
    logging.captureWarnings(True)
    sys.excepthook = _uncaught
    threading.excepthook = lambda raised: _uncaught(*raised[:3])


def _uncaught(*raised: Any) -> None:
    if raised[0] is not SystemExit:
        log.critical("uncaught %s in %s", raised[0].__name__, threading.current_thread().name, exc_info=raised)


def show_error(error: Exception) -> None:
    """The one that ends a command."""
    if isinstance(sys.stderr, _Printed):
        log.error("%s", error)
    else:
        click.echo(f"Error: {error}", err=True)
