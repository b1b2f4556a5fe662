"""What Client and Chain share: the methods of LLM as gRPC messages. Each has its own way to deliver those."""

import abc
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from jaxllm.api.methods import Methods
from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire
from jaxllm.api.rpc.wire_arrays import pack_tensor
from jaxllm.base.adapter_options import adapter_name, adapter_source
from jaxllm.base.arrays import to_host
from jaxllm.base.declare import boolean, refuse
from jaxllm.base.progress import Advance, no_progress
from jaxllm.engine.intake import Ask, TemplateKwargs, is_chat
from jaxllm.engine.outputs import Chunk, Completion, join_chunks
from jaxllm.text.tools import Tools

REPLY_INTERVAL = 1.0  # seconds of a whole answer that may be lost with its server


class Remote(Methods, abc.ABC):
    @property
    def adapters(self) -> list[str]:
        """The names that requests may give."""
        return [adapter.name for adapter in self._status().adapters]

    def add_adapter(self, name: str, source: str | os.PathLike | Mapping[str, Any]) -> None:
        """As `LLM.add_adapter`, on every server. A folder is one of the server's, whose operator must allow it."""
        request = pb.AddAdapterRequest(name=adapter_name("name", name))
        if isinstance(source := adapter_source("source", source), Mapping):
            for key, array in source.items():
                request.arrays[wire.pack_text(str(key), "source")].CopyFrom(pack_tensor(to_host(array, key)))
        else:
            request.source = wire.pack_text(os.fspath(source), "source")
        self._call_all("AddAdapter", request)

    def remove_adapter(self, name: str) -> None:
        self._call_all("RemoveAdapter", pb.RemoveAdapterRequest(name=adapter_name("name", name)))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._call("Detokenize", pb.DetokenizeRequest(token_ids=wire.pack_ids(token_ids, "token_ids"))).text

    def _status(self) -> pb.StatusResponse:
        return self._call("Status", pb.StatusRequest())

    def _complete(self, asks: Sequence[Ask], advance: Advance = no_progress) -> list[Completion]:
        choices = [choice for ask in asks for choice in ask.choices()]
        pairs = zip(self._answers([*map(_generate_request, choices)], advance), choices, strict=True)
        return [join_chunks([wire.unpack_output(reply, one.sampling) for reply in replies]) for replies, one in pairs]

    def _stream(self, ask: Ask) -> Generator[Chunk, None, None]:
        replies = self._replies(_generate_request(ask))

        def chunks() -> Generator[Chunk, None, None]:
            with closing(replies):
                for reply in replies:
                    yield wire.unpack_output(reply, ask.sampling)

        return chunks()

    def _tokenize(
        self, text: Any, special: bool, template_kwargs: TemplateKwargs, tools: Tools | None, adapter: str | None
    ) -> list[int]:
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
        return list(self._call("Tokenize", request).token_ids)

    def _embed(
        self, prompts: list[Any], pooling: str | None, normalize: bool, adapter: str | None, advance: Advance
    ) -> list[np.ndarray]:
        options: dict[str, Any] = {"pooling": pooling, "normalize": normalize, "adapter": adapter}
        requests = [pb.EmbedRequest(**wire.pack_prompt(one), **options) for one in prompts]
        return [np.array(reply.embedding, np.float32) for reply in self._embeddings(requests, advance)]

    @abc.abstractmethod
    def _call(self, method: str, request: Any) -> Any: ...

    @abc.abstractmethod
    def _call_all(self, method: str, request: Any) -> None: ...

    @abc.abstractmethod
    def _answers(self, requests: list[pb.GenerateRequest], advance: Advance) -> list[list[pb.GenerateResponse]]: ...

    @abc.abstractmethod
    def _replies(self, request: pb.GenerateRequest) -> Generator[pb.GenerateResponse, None, None]: ...

    @abc.abstractmethod
    def _embeddings(self, requests: list[pb.EmbedRequest], advance: Advance) -> list[pb.EmbedResponse]: ...


def in_parts(request: pb.GenerateRequest) -> pb.GenerateRequest:
    """For a whole answer that travels as a stream."""
    request.reply_interval = REPLY_INTERVAL
    return request


def _generate_request(choice: Ask) -> pb.GenerateRequest:
    prompt, sampling = wire.pack_prompt(choice.prompts[0]), wire.pack_sampling(choice.sampling)
    return pb.GenerateRequest(**prompt, sampling=sampling, **_for_the_template(choice.template_kwargs, choice.tools))


def _for_the_template(template_kwargs: TemplateKwargs, tools: Tools | None) -> dict[str, Any]:
    return {"template_kwargs_json": wire.pack_json(template_kwargs, "template_kwargs"), "tools": wire.pack_tools(tools)}
