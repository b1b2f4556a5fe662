"""The methods of LLM, run by servers that each hold some layers. Nothing here imports JAX."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from jaxllm.api.hops import answers
from jaxllm.api.hops.passes import call_any, run_pass
from jaxllm.api.hops.peers import Peers
from jaxllm.api.hops.routes import GivenRoute, read_route
from jaxllm.api.hops.session import ChainSession
from jaxllm.api.hops.trip import Trip
from jaxllm.api.methods import Methods
from jaxllm.api.prompts import split_prompts
from jaxllm.api.remote import Remote, in_parts
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import call_all
from jaxllm.api.rpc.each import run_each
from jaxllm.api.rpc.options import FailoverOptions
from jaxllm.base.progress import Advance, no_progress
from jaxllm.base.splits import check_layers
from jaxllm.engine.intake import SCORING, Ask
from jaxllm.engine.outputs import to_score
from jaxllm.engine.passes import Pass

T = TypeVar("T")
Route = Sequence[str | tuple[str, range | str]]

MAX_AT_ONCE = 64  # sequences of one call


def _routed(method: Callable[..., T]) -> Callable[..., T]:
    """The method, with one more keyword."""

    @functools.wraps(method)
    def call(self: "Chain", *args: Any, route: Route | None = None, **kwargs: Any) -> T:
        return method(self if route is None else self._along(route), *args, **kwargs)

    signature = inspect.signature(method)
    added = inspect.Parameter("route", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Route | None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


class Chain(Remote):
    """A model on servers that each hold some layers, with the arguments, results and errors of Client.

    Each request takes the quickest route, or its `route=`: a list of addresses, or of (address, layers). If a server is
    lost, others that hold those layers take its place. The chain looks for them for `failover_timeout` seconds, 60 by
    default. Threads may share one.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike | None = None,
        failover_timeout: float | None = None,
    ) -> None:
        connecting: dict[str, Any] = {"api_key": api_key, "tls": tls, "ca_file": ca_file}
        self._options = FailoverOptions(timeout=timeout, failover_timeout=failover_timeout, **connecting)  # type: ignore[arg-type]
        self._peers = Peers(addresses, self._options)
        self._given: GivenRoute | None = None

    generate = _routed(Methods.generate)
    chat = _routed(Methods.chat)
    stream = _routed(Methods.stream)
    embeddings = _routed(Methods.embeddings)
    logits = _routed(Methods.logits)
    embed = _routed(Methods.embed)
    forward = _routed(Methods.forward)
    backward = _routed(Methods.backward)
    head = _routed(Methods.head)
    session = _routed(Methods.session)

    def route(self, layers: range | str | None = None) -> list[tuple[str, range]]:
        """The route that a request would take now: each server's address, and the layers that it would run."""
        hops = self._trip().route(None if layers is None else check_layers("layers", layers))
        return [(hop.peer.address, hop.layers) for hop in hops]

    @_routed
    def score(self, prompt: Any, *, adapter: str | None = None) -> Any:
        """How likely each token of a prompt is: a Score, or a list of them for a list of prompts."""
        prompts, many = split_prompts(prompt)
        scoring = replace(SCORING, adapter=adapter)
        scores = [*map(to_score, self._complete([Ask([one], scoring) for one in prompts]))]
        return scores if many else scores[0]

    def close(self) -> None:
        """Cancel the calls in progress, and hang up."""
        self._peers.close()

    def _call_all(self, method: str, request: Any) -> None:
        call_all(self._peers.connections, method, request)

    def _along(self, route: Route) -> Self:
        twin = copy.copy(self)
        twin._given = read_route(route, self._peers.addresses)
        return twin

    def _trip(self) -> Trip:
        return Trip(self._peers, self._options, self._given)

    def _each(self, run: Callable[[Any, Trip], T], requests: Iterable[Any], advance: Advance = no_progress) -> list[T]:
        return run_each(run, requests, self._trip, advance, min(MAX_AT_ONCE, self._peers.max_running))

    def _call(self, method: str, request: Any) -> Any:
        """At the last hop, whose tokenizer is the one that generates."""
        count = len(self._peers.layers)
        return call_any(self._trip(), range(count, count), method, request)

    def _answers(self, requests: list[pb.GenerateRequest], advance: Advance) -> list[list[pb.GenerateResponse]]:
        return self._each(lambda request, trip: [*answers.generate(request, trip)], map(in_parts, requests), advance)

    def _replies(self, request: pb.GenerateRequest) -> Generator[pb.GenerateResponse, None, None]:
        return answers.generate(request, self._trip())

    def _embeddings(self, requests: list[pb.EmbedRequest], advance: Advance) -> list[pb.EmbedResponse]:
        return self._each(answers.embed, requests, advance)

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        return self._each(run_pass, passes)

    def _open_session(
        self, timeout: float, idle_timeout: float
    ) -> tuple[Callable[[Pass], list[np.ndarray]], Callable[[], None]]:
        session = ChainSession(self._trip(), timeout, idle_timeout)
        return session.run, session.close
