"""jaxllm worker"""

from typing import Any

import click

from jaxllm.cli.config import config_flag
from jaxllm.cli.flags import flags, given
from jaxllm.cli.logs import LogOptions
from jaxllm.cluster.options import WorkerOptions, token_from_environment


@click.command("worker")
@config_flag
@flags(WorkerOptions)
@flags(LogOptions)
def command(**values: Any) -> None:
    """Lend this host's devices to a server that was started with --cluster-port."""
    LogOptions(**given(LogOptions, values)).apply()
    options = WorkerOptions(**token_from_environment() | given(WorkerOptions, values))

    from jaxllm.cluster.worker import work  # imports JAX

    work(options)
