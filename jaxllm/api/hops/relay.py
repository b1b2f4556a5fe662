"""One sequence in a session at each hop of a route.

The client keeps all that it has sent to each hop. If one fails, those that take its place get all of that again, and
the other hops go on as they were: each takes only the tokens that it has not seen.
"""

import time
from typing import Any

import numpy as np

from jaxllm.api.hops.passes import joined, pass_for
from jaxllm.api.hops.routes import Hop
from jaxllm.api.hops.trip import Trip
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire_arrays
from jaxllm.api.rpc.outcomes import check_session_reply
from jaxllm.base.errors import JaxllmError, Unavailable
from jaxllm.engine.passes import Pass
from jaxllm.engine.relay import EVICTED

_PIECE_BYTES = 2**22  # of hidden states in one message
_PATIENCE = 5.0  # seconds for which an idle session keeps pages that another needs


class _Leg:
    """The session at one hop. It opens with its first message."""

    def __init__(self, trip: Trip, hop: Hop) -> None:
        self.hop, self._trip = hop, trip
        self.inputs: list[np.ndarray] = []
        self.seen = 0  # tokens in those
        self.call: Any = None

    def ask(self, request: pb.SessionRequest, timeout: float | None) -> pb.SessionResponse:
        """`timeout` is for the whole session."""
        connection = self.hop.peer.connection
        if self.call is None:
            self.call, self._outbox = connection.start_duplex("Session", timeout)
            self._trip.watch(self.call)
        self._outbox.put(request)
        with connection.translating_errors():
            reply = next(self.call, None)
        if reply is None:
            raise Unavailable(f"{self.hop.peer.address} ended the session")
        check_session_reply(reply)
        return reply

    def close(self) -> None:
        if self.call is not None:
            self._trip.calls.discard(self.call)
            self.call.cancel()
            self._outbox.put(None)


class Relay:
    def __init__(
        self, trip: Trip, route: list[Hop], opening: pb.SessionRequest, ending: pb.Relay | None = None
    ) -> None:
        """Each session's first request has the fields of `opening`. The last hop's also has `ending`, as it is then."""
        self._trip, self._opening, self._ending = trip, opening, ending
        self._legs = [_Leg(trip, hop) for hop in route]
        self._inputs: list[np.ndarray] = []  # of the calls that succeeded
        self._length, self._patience = 0, _PATIENCE
        self._returned = time.monotonic()
        runtime = route[0].peer.runtime
        self._piece, self._short_length = max(_PIECE_BYTES // (4 * runtime.hidden_size), 1), runtime.short_length

    def prompt(self) -> list[int]:
        """Have the last hop check and tokenize the ending's request."""
        while True:
            try:
                return [*self._ask(self._legs[-1], pb.SessionRequest(), 0).prompt_token_ids]
            except JaxllmError as error:
                self._replace(len(self._legs) - 1, error)

    def run(self, one: Pass) -> Any:
        """The next tokens' outputs, or with an ending its reply. If it raises, the sequence is as it was."""
        length, hurried = self._length + len(one.x), time.monotonic() - self._returned < self._patience / 2
        try:
            if self._length <= self._short_length < length and self._length:  # all keys change with LongRoPE's factors
                self.close()
            while (result := self._try(one, length)) is None:
                self.close()
                self._patience *= 2 if hurried else 1  # so that in the end it outlasts the other hops, however slow
        except BaseException:
            self.close()
            raise
        self._inputs.append(one.x)
        self._length, self._returned = length, time.monotonic()
        self._trip.progressed()
        return result if self._ending else [output[-len(one.x) :] for output in result]

    def close(self) -> None:
        """End the sessions. Another call would open new ones, and replay the sequence."""
        for leg in self._legs:
            leg.close()
        self._legs = [_Leg(self._trip, leg.hop) for leg in self._legs]

    def _try(self, one: Pass, length: int) -> Any:
        """None if a server evicted it. It must then give up its pages everywhere, as others may wait for those."""
        x = one.x if self._legs[0].seen == self._length else np.concatenate([*self._inputs, one.x])
        outputs, index = [x], 0
        while index < len(self._legs):
            leg = self._legs[index]
            leg.inputs.append(x := outputs[-1][leg.seen - length :])
            try:
                replies = self._send(leg, one, x, length)
            except JaxllmError as error:
                if error.code == EVICTED:
                    return None
                outputs[-1] = np.concatenate(leg.inputs)
                self._replace(index, error)
                continue
            leg.seen, index = length, index + 1
            if self._ending and index == len(self._legs):
                return replies[-1]
            pieces = [wire_arrays.unpack_arrays(reply.forward) for reply in replies]
            whole = pieces[0] if len(pieces) == 1 else [*map(np.concatenate, zip(*pieces, strict=True))]
            outputs = joined(outputs, whole, one)
        return outputs

    def _send(self, leg: _Leg, one: Pass, x: np.ndarray, length: int) -> list[pb.SessionResponse]:
        replies = []
        for start in range(0, len(x), self._piece):
            forward = wire_arrays.pack_forward(pass_for(leg.hop, one, x[start : start + self._piece]))
            replies.append(self._ask(leg, pb.SessionRequest(forward=forward), length))
            if replies[-1].generate.finish_reason:  # a prompt that is only scored ends a token early
                break
        return replies

    def _ask(self, leg: _Leg, request: pb.SessionRequest, length: int) -> pb.SessionResponse:
        if leg.call is None:
            request.MergeFrom(self._opening)
            request.relay.MergeFrom(self._ending if self._ending and leg is self._legs[-1] else pb.Relay())
            request.relay.length, request.relay.patience = length, self._patience
            request.relay.max_context = min(request.relay.max_context, leg.hop.peer.max_context)
        return leg.ask(request, self._trip.seconds_left if self._ending else None)

    def _replace(self, index: int, error: JaxllmError) -> None:
        self._legs[index].close()
        self._legs[index : index + 1] = [_Leg(self._trip, h) for h in self._trip.detour(self._legs[index].hop, error)]
