"""The methods of LLM, run by a server. Nothing here imports JAX."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import grpc
import numpy as np

from jaxllm.api.methods import Methods, Samplings, TemplateKwargs
from jaxllm.api.prompts import samplings, split_prompts
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire, wire_arrays
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import DEFAULT_PORT, ClientOptions
from jaxllm.api.rpc.outcomes import error_for
from jaxllm.base.declare import boolean, refuse
from jaxllm.engine.intake import Messages, is_chat
from jaxllm.engine.outputs import Chunk, Score, join_chunks
from jaxllm.engine.passes import Pass
from jaxllm.engine.sampling import Sampling

_BY_NUMBER = {status.value[0]: status for status in grpc.StatusCode}


class Client(Methods):
    """A model served by `jaxllm serve`, with the arguments, results and errors of LLM. Threads may share one.

    `timeout` is the seconds that each prompt may take. `ca_file` has the certificates to trust, and implies `tls`.
    """

    def __init__(
        self,
        address: str = f"127.0.0.1:{DEFAULT_PORT}",
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        ca_file: str | os.PathLike | None = None,
    ) -> None:
        options: dict[str, Any] = {"api_key": api_key, "timeout": timeout, "tls": tls, "ca_file": ca_file}
        self._connection = Connection(address, ClientOptions(**options))

    def stream(
        self, prompt: Any, *, sampling: Samplings = None, template_kwargs: TemplateKwargs = None, **options: Any
    ) -> Generator[Chunk, None, None]:
        """The answer to one prompt or conversation, as it is made. Closing the iterator cancels the request."""
        (chosen,) = samplings(1, sampling, options)
        return self._chunks(_request(prompt, chosen, template_kwargs), chosen)

    def tokenize(self, text: str | Messages, add_special_tokens: bool = True) -> list[int]:
        request = pb.TokenizeRequest(add_special_tokens=boolean("add_special_tokens", add_special_tokens))
        if isinstance(text, str):
            request.text = wire.pack_text(text, "text")
        elif is_chat(text):
            request.messages.extend(wire.pack_messages(text))
        else:
            raise refuse("text", "a string or a list of messages", text)
        return list(self._connection.call("Tokenize", request).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=wire.pack_ids(token_ids, "token_ids"))
        return self._connection.call("Detokenize", request).text

    def score(self, prompt: Any) -> Any:
        """How likely each token of a prompt is: a Score, or a list of them for a list of prompts."""
        prompts, many = split_prompts(prompt)
        replies = self._connection.call_each("Score", [pb.ScoreRequest(**wire.pack_prompt(one)) for one in prompts])
        scores = [Score(list(reply.token_ids), list(reply.logprobs), list(reply.is_greedy)) for reply in replies]
        return scores if many else scores[0]

    def close(self) -> None:
        """Cancel the calls in progress, and hang up."""
        self._connection.close()

    def _complete(
        self, prompts: list[Any], many: bool, sampling: Samplings, options: dict[str, Any], kwargs: TemplateKwargs
    ) -> Any:
        chosen = samplings(len(prompts), sampling, options)
        requests = [_request(prompt, one, kwargs) for prompt, one in zip(prompts, chosen, strict=True)]
        replies = self._connection.call_each("Generate", requests)
        completions = [join_chunks([chunk]) for chunk in map(wire.unpack_output, replies, chosen)]
        return completions if many else completions[0]

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        if passes[0].grad is None:
            replies = self._connection.call_each("Forward", map(wire_arrays.pack_forward, passes))
        else:
            replies = self._connection.call_each("Backward", map(wire_arrays.pack_backward, passes))
        return [wire_arrays.unpack_arrays(reply) for reply in replies]

    def _open_session(
        self, timeout: float, idle_timeout: float
    ) -> tuple[Callable[[Pass], list[np.ndarray]], Callable[[], None]]:
        ask, hang_up = self._connection.open_duplex("Session")
        ask(pb.SessionRequest(timeout=timeout, idle_timeout=idle_timeout))

        def run(one: Pass) -> list[np.ndarray]:
            reply = ask(pb.SessionRequest(forward=wire_arrays.pack_forward(one)))
            if reply.error_code:
                raise error_for(_BY_NUMBER[reply.error_code], reply.error, reply.param, reply.code)
            return wire_arrays.unpack_arrays(reply.forward)

        return run, hang_up

    def _chunks(self, request: pb.GenerateRequest, sampling: Sampling) -> Generator[Chunk, None, None]:
        with closing(self._connection.stream("GenerateStream", request)) as replies:
            for reply in replies:
                yield wire.unpack_output(reply, sampling)


def _request(prompt: Any, sampling: Sampling, template_kwargs: TemplateKwargs) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        **wire.pack_prompt(prompt),
        sampling=wire.pack_sampling(sampling),
        template_kwargs_json=wire.pack_json(template_kwargs, "template_kwargs"),
    )
