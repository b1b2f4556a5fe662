"""Finds the subcommand, and turns errors into one line."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

import click

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.version import VERSION
from jaxllm.cli.logs import log_as_text, show_error

_COMMANDS = ["batch", "bench", "chat", "convert", "generate", "launch", "plan", "serve", "status", "worker"]


class _Commands(click.Group):
    """Each has a module that defines its `command`, and is imported only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"jaxllm.cli.{cmd_name}").command if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION)
def cli() -> None:
    """Inference for Llama and BLOOM models in JAX."""


def main(arguments: Sequence[str] | None = None) -> None:
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # its older name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # as `plan` assumes; JAX alone takes 75% of a GPU
    # A stray byte is refused with its prompt, and a character that the locale lacks is printed as its escape.
    sys.stdin = sys.stdin or io.StringIO()
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors=errors)
    log_as_text()
    try:
        status = cli.main(arguments, prog_name="jaxllm", standalone_mode=False)
    except click.Abort:
        status = 130
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except (JaxllmError, OSError) as error:
        status = report(error)
    sys.exit(status or 0)


def report(error: Exception) -> int:
    """Print an error, and return the exit status for it."""
    show_error(error)
    return 2 if isinstance(error, InvalidArgument) else 1
