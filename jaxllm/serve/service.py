"""What the two protocols share: the server's state, who may call, and the record of each call."""

import asyncio
import hmac
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from jaxllm.api.rpc.outcomes import INSTANCE_KEY, CallerLeft, Unauthenticated
from jaxllm.base.errors import JaxllmError, Overloaded, Unavailable
from jaxllm.base.version import VERSION
from jaxllm.engine.router import Served
from jaxllm.serve.adapters import AdapterUpdates
from jaxllm.serve.call import Call, Waker
from jaxllm.serve.metrics import Metrics
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.record import HttpCall, Record
from jaxllm.serve.resources import Resources
from jaxllm.serve.tracing import start_tracing

log = logging.getLogger(__name__)

MAX_OTHER_CALLS = 8192  # in progress, beside those that the queue has room for

ClusterStatus = Callable[[], dict[str, Any]]  # a leader's fields of StatusResponse; it must not block


class Service:
    """Lives on the event loop. Its state goes from loading to serving to draining.

    A leader is unavailable while it has given up waiting for workers.
    """

    def __init__(self, model: str, options: ServerOptions, cluster: ClusterStatus) -> None:
        self.model = options.served_model_name or model
        self.engine: Served | None = None
        self.identity: dict[str, str] = {}  # of the engine's model
        self.instance = secrets.token_hex(8)
        self.started = time.time()
        self.metrics = Metrics(self.status)
        self.spans = start_tracing(options.otlp_endpoint, self.model)
        self.adapters = AdapterUpdates(options.allow_adapters_from, self.model)
        self._api_key = options.api_key
        self._resources = Resources(options.queue_timeout)
        self._max_calls = options.max_queue + MAX_OTHER_CALLS
        self._cluster = cluster
        self._refusal: str | None = None
        self._waker = Waker()
        self._calls: set[Call] = set()

    @property
    def state(self) -> str:
        if self._refusal or not self.engine:
            return "draining" if self._refusal else "loading"
        return "unavailable" if self.engine.refusal else "serving"

    @property
    def ready(self) -> bool:
        """Whether requests are taken."""
        return self.live and self.state == "serving"

    @property
    def live(self) -> bool:
        """False only when nothing but a restart would help."""
        return not (self.engine and self.engine.stopped.done())

    def status(self) -> dict[str, Any]:
        """The fields of StatusResponse. The metrics read them too."""
        status: dict[str, Any] = {"state": self.state, "model": self.model, "version": VERSION}
        status |= {"uptime_seconds": int(time.time() - self.started), "instance": self.instance, **self._cluster()}
        if self.engine:
            runner, config, held = self.engine.runner, self.engine.intake.config, self.engine.intake.held
            limits = {"max_context": runner.limits.max_context, "max_running": runner.limits.max_running}
            limits |= {"vocab_size": config.vocab_size, "hidden_size": config.hidden_size}
            limits |= {"first_layer": held.start, "stop_layer": held.stop, "model_layers": config.num_hidden_layers}
            limits["short_length"] = runner.limits.short_length
            status |= {"runtime": asdict(runner.description) | limits, "load": asdict(self.engine.load())}
            if named := self.engine.intake.adapters.named:
                status["adapters"] = [{"name": n, "rank": a.rank, "checksum": a.digest.hex()} for n, a in named.items()]
        return status

    @contextmanager
    def call(self, method: str, headers: Mapping[str, str], http: HttpCall | None = None) -> Iterator[Call]:
        """Handle one request in this block. It raises only JaxllmError, and leaving it cancels what still runs."""
        refusal = self._refusal or (None if self.engine else "the server is loading its model; try again soon")
        call = Call(self.engine if self.engine and not refusal else Unavailable(refusal), self._waker, self._resources)
        call.id = http.id if http else call.id
        began = time.monotonic()
        failure: type[JaxllmError] | None = CallerLeft
        self._calls.add(call)
        try:
            self.authenticate(headers)
            if headers.get(INSTANCE_KEY, self.instance) != self.instance:
                raise Unavailable("the server has restarted since the caller asked what it holds")
            if len(self._calls) > self._max_calls:
                raise Overloaded(f"{self._max_calls} calls are in progress, which is the limit; try again later")
            yield call
            failure = None
        except JaxllmError as error:
            failure = type(error)
            raise
        except Exception as error:
            log.exception("request %s met a bug", call.id, extra={"fields": {"request_id": call.id}})
            failure = JaxllmError
            raise JaxllmError(f"internal error; look for request {call.id} in the server's log") from error
        finally:
            self._calls.discard(call)
            record = Record(call.id, method, headers, http, failure, began, time.monotonic() - began, call.finished)
            try:
                self.metrics.record(method, record.outcome, record.seconds, call.finished)
                if failure or call.finished or not call.routine:
                    record.log(self.spans.add(record, call) if self.spans else {})
            finally:
                call.close()

    def turn_away(self, headers: Mapping[str, str], http: HttpCall, failure: type[JaxllmError]) -> None:
        """Log a request that reaches no route."""
        record = Record(http.id, "other", headers, http, failure, time.monotonic())
        record.log(self.spans.add(record, None) if self.spans else {})

    def refuse(self, reason: str) -> None:
        """Take no more requests."""
        self._refusal = reason

    def fail(self, reason: str) -> None:
        for call in self._calls:
            call.fail(Unavailable(reason))

    async def idle(self, timeout: float) -> None:
        """Wait until no call is in progress, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._calls:
                    await asyncio.sleep(0.02)

    def authenticate(self, headers: Mapping[str, str]) -> None:
        """Anthropic's clients send the key in a header of its own."""
        if self._api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(hmac.compare_digest(ascii(key.strip()), ascii(self._api_key)) for key in keys):
            problem = "is wrong" if scheme or any(keys) else "is missing"
            raise Unauthenticated(f"the API key {problem}; pass api_key, or send 'Authorization: Bearer KEY'")
