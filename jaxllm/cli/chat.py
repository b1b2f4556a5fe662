"""jaxllm chat"""

import contextlib
import sys
from typing import Any

import click

from jaxllm.base.errors import InvalidArgument
from jaxllm.cli.flags import flags, take_sampling
from jaxllm.cli.target import Target, target_flags
from jaxllm.cli.turns import Command, read_turns
from jaxllm.engine.sampling import Sampling


@click.command()
@click.argument("positional", metavar="[MODEL]", required=False)
@click.option("--system", help="A system message to start with.")
@target_flags()
@flags(Sampling, skip=("echo", "logprobs", "priority", "adapter"))
def command(positional: str | None, system: str | None, **values: Any) -> None:
    """Talk to a model, a line at a time. Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves."""
    sampling = Sampling(**take_sampling(values))
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with Target.read(values, positional).open() as llm:
        llm.tokenize([*opening, {"role": "user", "content": "Hello"}])  # a model with no template fails now
        for turn in read_turns():
            if turn is Command.CLEAR:
                messages = opening
                continue
            asked, answer, thinking = [*messages, {"role": "user", "content": turn}], "", False
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    for chunk in llm.stream(asked, sampling=sampling):
                        answer += chunk.text
                        if chunk.reasoning:
                            click.secho(chunk.reasoning, nl=False, err=True, dim=True)
                        if thinking and chunk.text:
                            click.echo("\n", err=True)
                        thinking = bool(chunk.reasoning or thinking) and not chunk.text
                        click.echo(chunk.text, nl=False, color=True)  # or click would drop escape codes
            except InvalidArgument as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"Error: {error}. /clear starts again.", err=True)
                continue
            click.echo()
            messages = [*asked, {"role": "assistant", "content": answer}]
