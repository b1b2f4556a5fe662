"""The calls of a Connection, on whichever of several servers works. A stream goes on from the tokens that it has."""

import math
import secrets
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import Duplex, call_all
from jaxllm.api.rpc.each import run_each
from jaxllm.api.rpc.options import FailoverOptions
from jaxllm.api.rpc.roster import Patience, Roster, Server
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.progress import Advance, no_progress
from jaxllm.engine.intake import OTHER_PROMPT


class _Unfit(Exception):
    """The server works, but cannot go on with this answer."""


class _Errand:
    """One request on its way round the servers. Another thread may cancel it."""

    def __init__(self, roster: Roster, options: FailoverOptions) -> None:
        self._roster, self._options = roster, options
        self._deadline = math.inf if options.timeout is None else time.monotonic() + options.timeout
        self._patience: Patience | None = None  # since the first failure after its last progress
        self._unfit: dict[Server, str] = {}
        self._call: Any = None
        self._cancelled = threading.Event()

    def next_server(self) -> Server:
        patience = self._patience or Patience(self._options.failover_timeout)
        return self._roster.choose(patience, self._deadline, self._unfit, self._cancelled.is_set)

    @contextmanager
    def trying(self, server: Server) -> Iterator[None]:
        """Swallows the errors after which another server is worth a try."""
        try:
            with server.connection.translating_errors():
                yield
        except _Unfit as reason:
            self._unfit[server] = f"{server.address} {reason}"
        except InvalidArgument as error:
            if error.code != OTHER_PROMPT:
                raise
            self._unfit[server] = f"{server.address} has another tokenizer or chat template"
        except Unavailable as error:
            if self._cancelled.is_set() or time.monotonic() >= self._deadline:
                raise
            self._roster.lost(server, error)
        finally:
            if self._call is not None:
                self._call.cancel()
        self._patience = self._patience or Patience(self._options.failover_timeout)

    def start(self, server: Server, method: str, request: Any) -> Any:
        left = None if self._options.timeout is None else self._deadline - time.monotonic()
        self._call = server.connection.start(method, request, left)
        if self._cancelled.is_set():
            self._call.cancel()
        return self._call

    def progressed(self) -> None:
        self._patience = None

    def cancel(self) -> None:
        self._cancelled.set()
        if self._call is not None:
            self._call.cancel()


class Failover:
    """Safe to share between threads."""

    def __init__(self, addresses: Sequence[str], options: FailoverOptions) -> None:
        self._roster = Roster(addresses, options)
        self._new_errand = partial(_Errand, self._roster, options)

    def call(self, method: str, request: Any) -> Any:
        return _call(method, request, self._new_errand())

    def call_all(self, method: str, request: Any) -> None:
        call_all({server.address: server.connection for server in self._roster.servers}, method, request)

    def call_each(self, method: str, requests: Iterable[Any], advance: Advance = no_progress) -> list[Any]:
        return run_each(partial(_call, method), requests, self._new_errand, advance)

    def stream(self, method: str, request: pb.GenerateRequest) -> Generator[pb.GenerateResponse, None, None]:
        yield from _stream(method, request, self._new_errand())

    def stream_each(
        self, method: str, requests: Iterable[pb.GenerateRequest], advance: Advance
    ) -> list[list[pb.GenerateResponse]]:
        return run_each(
            lambda request, errand: [*_stream(method, request, errand)], requests, self._new_errand, advance
        )

    def open_duplex(self, method: str, first: Any) -> Duplex:
        """Once it is open, it stays with its server."""
        errand = self._new_errand()
        while True:
            with errand.trying(server := errand.next_server()):
                return server.connection.open_duplex(method, first)

    def close(self) -> None:
        self._roster.close()


def _call(method: str, request: Any, errand: _Errand) -> Any:
    while True:
        with errand.trying(server := errand.next_server()):
            return errand.start(server, method, request).result()


def _stream(method: str, request: pb.GenerateRequest, errand: _Errand) -> Iterator[pb.GenerateResponse]:
    """The request keeps what the next server needs."""
    if not request.sampling.HasField("seed"):  # the ids of calls follow from it, and a call may span the break
        request.sampling.seed = secrets.randbits(63)
    finished = False
    while not finished:
        with errand.trying(server := errand.next_server()):
            resumed = len(request.resume.token_ids)
            for reply in errand.start(server, method, request):
                if reply.resumed_tokens != resumed:
                    raise _Unfit("is too old to go on with an answer, and would start it over")
                request.resume.token_ids.extend(reply.token_ids)
                request.resume.prompt_token_ids.extend(() if request.token_ids else reply.prompt_token_ids)
                finished = bool(reply.finish_reason)
                errand.progressed()
                yield reply
            if not finished:
                raise Unavailable(f"{server.address} ended the stream before the answer")
