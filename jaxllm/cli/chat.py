"""jaxllm chat"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

from jaxllm.api.llm import LLM
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.flags import flags, given
from jaxllm.engine.sampling import Sampling


@click.command()
@click.option("--system", help="A system message to start with.")
@flags(Options)
@flags(Sampling, skip=("echo", "logprobs", "priority"))
def command(system: str | None, **values: Any) -> None:
    """Talk to a model, a line at a time. Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves."""
    sampling = Sampling(**given(Sampling, values))
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with LLM(**given(Options, values)) as llm:
        llm.tokenize([*opening, {"role": "user", "content": "Hello"}])  # a model with no template fails now
        for line in _lines():
            if line == "/clear":
                messages = opening
                continue
            asked, answer = [*messages, {"role": "user", "content": line}], ""
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    for chunk in llm.stream(asked, sampling=sampling):
                        answer += chunk.text
                        click.echo(chunk.text, nl=False, color=True)  # or click would drop escape codes
            except InvalidArgument as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"Error: {error}. /clear starts again.", err=True)
                continue
            click.echo()
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
