"""Generations and embeddings along a route. The last hop has the request, and the others see only its tokens."""

import secrets
from collections.abc import Generator
from contextlib import closing

import numpy as np

from jaxllm.api.hops.relay import Relay
from jaxllm.api.hops.routes import Hop
from jaxllm.api.hops.trip import Trip
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.wire import unpack_adapter
from jaxllm.base.errors import JaxllmError, Unavailable
from jaxllm.engine.passes import Pass

Replies = Generator[pb.GenerateResponse, None, None]


def generate(given: pb.GenerateRequest, trip: Trip) -> Replies:
    """A server that is a whole route by itself streams the answer, with its prefix cache and its drafts."""
    ending = pb.Relay(generate=given)
    request = ending.generate  # it keeps what a server needs to go on with the answer
    if not request.sampling.HasField("seed"):
        request.sampling.seed = secrets.randbits(63)
    trip.start_clock()
    if request.sampling.adapter:
        request.sampling.adapter = trip.exactly(request.sampling.adapter)
    route = trip.route()
    while len(route) == 1:
        try:
            with trip.calling(route[0], "GenerateStream", request) as replies:
                for reply in replies:
                    trip.progressed()
                    yield _note(request, reply)
                    if reply.finish_reason:
                        return
            raise Unavailable(f"{route[0].peer.address} ended the stream before the answer")
        except JaxllmError as error:
            route = trip.detour(route[0], error)
    with closing(_relay(trip, route, ending, request.sampling.priority)) as relay:
        request.resume.prompt_token_ids[:] = relay.prompt()
        tokens = [*request.resume.prompt_token_ids, *request.resume.token_ids]
        while True:
            reply = relay.run(_tokens(tokens, request)).generate
            yield _note(request, reply)
            if reply.finish_reason:
                return
            tokens = [*reply.token_ids]


def embed(request: pb.EmbedRequest, trip: Trip) -> pb.EmbedResponse:
    trip.start_clock()
    if request.adapter:
        request.adapter = trip.exactly(request.adapter)
    route = trip.route()
    while len(route) == 1:
        try:
            return trip.call(route[0], "Embed", request)
        except JaxllmError as error:
            route = trip.detour(route[0], error)
    with closing(_relay(trip, route, pb.Relay(embed=request))) as relay:
        return relay.run(_tokens(relay.prompt(), request)).embed


def _relay(trip: Trip, route: list[Hop], ending: pb.Relay, priority: int = 0) -> Relay:
    ending.max_context = min(hop.peer.max_context for hop in route)
    return Relay(trip, route, pb.SessionRequest(relay=pb.Relay(priority=priority)), ending)


def _tokens(tokens: list[int], request: pb.GenerateRequest | pb.EmbedRequest) -> Pass:
    """What the hops run for a request."""
    return Pass(np.array(tokens, np.int32), adapter=unpack_adapter(request))


def _note(request: pb.GenerateRequest, reply: pb.GenerateResponse) -> pb.GenerateResponse:
    request.resume.token_ids.extend(reply.token_ids)
    if reply.prompt_token_ids:
        request.resume.prompt_token_ids[:] = reply.prompt_token_ids
    return reply
