"""The model that a command works with: one that it loads, or a server's."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.api.llm import LLM
from jaxllm.api.rpc.options import FailoverOptions, key_from_environment
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.flags import flags, given, model_options


def target_flags(skip: Collection[str] = ()) -> Callable[[Any], Any]:
    text = "The gRPC address of a server, or A,B to fail over between several. By default, load the model here."
    server = click.option("--server", metavar="HOST:PORT", help=text)
    return lambda command: server(flags(FailoverOptions)(flags(Options, skip)(command)))


@dataclass(frozen=True)
class Target:
    server: str | None
    arguments: dict[str, Any]  # of Client, or of LLM

    @classmethod
    def read(cls, values: dict[str, Any], positional: str | None = None) -> "Target":
        server, local, remote = values["server"], given(Options, values), given(FailoverOptions, values)
        if stray := list(local if server else remote):
            flag = "--" + stray[0].replace("_", "-")
            raise InvalidArgument(
                f"{flag} has no effect {'with' if server else 'without'} --server; leave one of them out"
            )
        if server and positional:
            raise InvalidArgument(f"the model {positional!r} has no effect with --server; leave one of them out")
        if server:
            return cls(server, key_from_environment() | remote)
        return cls(None, local | ({"model": model_options(values, positional).model} if positional else {}))

    def open(self, **more: Any) -> LLM | Client:
        """`more` are options for a model that is loaded here."""
        if not self.server:
            return LLM(**self.arguments | more)
        addresses = [address.strip() for address in self.server.split(",")]
        return Client(addresses if len(addresses) > 1 else self.server, **self.arguments)
