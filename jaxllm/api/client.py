"""The methods of LLM, run by a server. Nothing here imports JAX."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from jaxllm.api.methods import Methods
from jaxllm.api.prompts import split_prompts
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire, wire_arrays
from jaxllm.api.rpc.adapters import RemoteAdapters
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.failover import Failover
from jaxllm.api.rpc.options import DEFAULT_PORT, ClientOptions, FailoverOptions
from jaxllm.api.rpc.outcomes import check_session_reply
from jaxllm.base.adapter_options import optional_adapter
from jaxllm.base.declare import boolean, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.progress import Advance, no_progress
from jaxllm.engine.intake import Ask, TemplateKwargs, is_chat
from jaxllm.engine.outputs import Chunk, Completion, Score, join_chunks
from jaxllm.engine.passes import Pass
from jaxllm.engine.sampling import Sampling
from jaxllm.text.tools import Tools

REPLY_INTERVAL = 1.0  # seconds of a whole answer that may be lost with its server


class Client(Methods, RemoteAdapters):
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

    @property
    def adapters(self) -> list[str]:
        """The names that requests may give."""
        return [adapter.name for adapter in self._status().adapters]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=wire.pack_ids(token_ids, "token_ids"))
        return self._connection.call("Detokenize", request).text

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

    def _status(self) -> pb.StatusResponse:
        return self._connection.call("Status", pb.StatusRequest())

    def _call_all(self, method: str, request: Any) -> None:
        self._connection.call_all(method, request)

    def _complete(self, asks: Sequence[Ask], advance: Advance = no_progress) -> list[Completion]:
        choices = [choice for ask in asks for choice in ask.choices()]
        requests = [*map(generate_request, choices)]
        if isinstance(self._connection, Failover):  # streams, so that a lost server's tokens are not lost with it
            for request in requests:
                request.reply_interval = REPLY_INTERVAL
            answers = self._connection.stream_each("GenerateStream", requests, advance)
        else:
            answers = [[reply] for reply in self._connection.call_each("Generate", requests, advance)]
        pairs = zip(answers, choices, strict=True)
        return [join_chunks([wire.unpack_output(reply, one.sampling) for reply in replies]) for replies, one in pairs]

    def _stream(self, ask: Ask) -> Generator[Chunk, None, None]:
        return self._chunks(generate_request(ask), ask.sampling)

    def _tokenize(
        self, text: Any, special: bool, template_kwargs: TemplateKwargs, tools: Tools | None, adapter: str | None
    ) -> list[int]:
        request = tokenize_request(text, special, template_kwargs, tools, adapter)
        return list(self._connection.call("Tokenize", request).token_ids)

    def _embed(
        self, prompts: list[Any], pooling: str | None, normalize: bool, adapter: str | None, advance: Advance
    ) -> list[np.ndarray]:
        requests = embed_requests(prompts, pooling, normalize, adapter)
        replies = self._connection.call_each("Embed", requests, advance)
        return [np.array(reply.embedding, np.float32) for reply in replies]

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

    def _chunks(self, request: pb.GenerateRequest, sampling: Sampling) -> Generator[Chunk, None, None]:
        with closing(self._connection.stream("GenerateStream", request)) as replies:
            for reply in replies:
                yield wire.unpack_output(reply, sampling)


def tokenize_request(
    text: Any, special: bool, template_kwargs: TemplateKwargs, tools: Tools | None, adapter: str | None
) -> pb.TokenizeRequest:
    special = boolean("add_special_tokens", special)
    request = pb.TokenizeRequest(
        add_special_tokens=special, adapter=adapter, **_for_the_template(template_kwargs, tools)
    )
    if isinstance(text, str):
        request.text = wire.pack_text(text, "text")
    elif is_chat(text):
        request.messages.extend(wire.pack_messages(text))
    else:
        raise refuse("text", "a string or a list of messages", text)
    return request


def embed_requests(
    prompts: list[Any], pooling: str | None, normalize: bool, adapter: str | None
) -> list[pb.EmbedRequest]:
    options: dict[str, Any] = {"pooling": pooling, "normalize": normalize, "adapter": adapter}
    return [pb.EmbedRequest(**wire.pack_prompt(one), **options) for one in prompts]


def generate_request(choice: Ask) -> pb.GenerateRequest:
    prompt, sampling = wire.pack_prompt(choice.prompts[0]), wire.pack_sampling(choice.sampling)
    return pb.GenerateRequest(**prompt, sampling=sampling, **_for_the_template(choice.template_kwargs, choice.tools))


def _for_the_template(template_kwargs: TemplateKwargs, tools: Tools | None) -> dict[str, Any]:
    return {"template_kwargs_json": wire.pack_json(template_kwargs, "template_kwargs"), "tools": wire.pack_tools(tools)}
