"""The methods of LLM, run by a server. Nothing here imports JAX."""

import os
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from jaxllm.api.prompts import split_prompts
from jaxllm.api.remote import Remote, in_parts
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire, wire_arrays
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.failover import Failover
from jaxllm.api.rpc.options import DEFAULT_PORT, ClientOptions, FailoverOptions
from jaxllm.api.rpc.outcomes import check_session_reply
from jaxllm.base.adapter_options import optional_adapter
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.progress import Advance
from jaxllm.engine.outputs import Score
from jaxllm.engine.passes import Pass


class Client(Remote):
    """A model served by `jaxllm serve`, with the arguments, results and errors of LLM. Threads may share one.

    `timeout` is the seconds that each prompt may take. `ca_file` has the certificates to trust, and implies `tls`.

    With a list of addresses, a call whose server is lost goes on at another, from the tokens that it already has. It
    looks for one for `failover_timeout` seconds, 60 by default.
    """

    def __init__(
        self,
        address: str | Sequence[str] = f"127.0.0.1:{DEFAULT_PORT}",
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike | None = None,
        failover_timeout: float | None = None,
    ) -> None:
        options: dict[str, Any] = {"api_key": api_key, "timeout": timeout, "tls": tls, "ca_file": ca_file}
        self._connection: Connection | Failover
        if isinstance(address, list | tuple):
            options["failover_timeout"] = failover_timeout
            self._connection = Failover(address, FailoverOptions(**options))
        elif failover_timeout is not None:
            problem = "failover_timeout has no effect with one address; give a list of them, or leave it out"
            raise InvalidArgument(problem, param="failover_timeout")
        else:
            self._connection = Connection(address, ClientOptions(**options))  # type: ignore[arg-type]

    def score(self, prompt: Any, *, adapter: str | None = None) -> Any:
        """How likely each token of a prompt is: a Score, or a list of them for a list of prompts."""
        prompts, many = split_prompts(prompt)
        requests = [pb.ScoreRequest(**wire.pack_prompt(one), adapter=optional_adapter(adapter)) for one in prompts]
        replies = self._connection.call_each("Score", requests)
        scores = [Score(list(reply.token_ids), list(reply.logprobs), list(reply.is_greedy)) for reply in replies]
        return scores if many else scores[0]

    def close(self) -> None:
        """Cancel the calls in progress, and hang up."""
        self._connection.close()

    def _call_all(self, method: str, request: Any) -> None:
        self._connection.call_all(method, request)

    def _call(self, method: str, request: Any) -> Any:
        return self._connection.call(method, request)

    def _answers(self, requests: list[pb.GenerateRequest], advance: Advance) -> list[list[pb.GenerateResponse]]:
        if isinstance(self._connection, Failover):  # streams, so that a lost server's tokens are not lost with it
            return self._connection.stream_each("GenerateStream", map(in_parts, requests), advance)
        return [[reply] for reply in self._connection.call_each("Generate", requests, advance)]

    def _replies(self, request: pb.GenerateRequest) -> Generator[pb.GenerateResponse, None, None]:
        return self._connection.stream("GenerateStream", request)

    def _embeddings(self, requests: list[pb.EmbedRequest], advance: Advance) -> list[pb.EmbedResponse]:
        return self._connection.call_each("Embed", requests, advance)

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        if passes[0].grad is None:
            replies = self._connection.call_each("Forward", map(wire_arrays.pack_forward, passes))
        else:
            replies = self._connection.call_each("Backward", map(wire_arrays.pack_backward, passes))
        return [wire_arrays.unpack_arrays(reply) for reply in replies]

    def _open_session(
        self, timeout: float, idle_timeout: float
    ) -> tuple[Callable[[Pass], list[np.ndarray]], Callable[[], None]]:
        first = pb.SessionRequest(timeout=timeout, idle_timeout=idle_timeout)
        ask, hang_up = self._connection.open_duplex("Session", first)

        def run(one: Pass) -> list[np.ndarray]:
            reply = ask(pb.SessionRequest(forward=wire_arrays.pack_forward(one)))
            check_session_reply(reply)
            return wire_arrays.unpack_arrays(reply.forward)

        return run, hang_up
