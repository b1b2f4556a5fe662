"""jaxllm chat"""

import contextlib
import sys
from typing import Any

import click

from jaxllm.api.llm import LLM
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.flags import flags, given
from jaxllm.cli.turns import Command, read_turns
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
        for turn in read_turns():
            if turn is Command.CLEAR:
                messages = opening
                continue
            asked, answer = [*messages, {"role": "user", "content": turn}], ""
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
