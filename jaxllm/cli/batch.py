"""jaxllm batch"""

import logging
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.api.llm import LLM
from jaxllm.api.rpc.options import ClientOptions, key_from_environment
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.flags import flags, given
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.batch import run_jobs
from jaxllm.serve.jobs import Results, read_jobs

log = logging.getLogger(__name__)


@click.command("batch")
@click.argument("jobs_file", metavar="JOBS", type=Path)
@click.argument("results_file", metavar="RESULTS", type=Path)
@click.option("--server", metavar="HOST:PORT", help="The gRPC address of a server. By default, load the model here.")
@click.option("--strict", is_flag=True, help="Exit with status 1 if any job has failed, in this run or an earlier one.")
@flags(ClientOptions)
@flags(Options)
@flags(Sampling)
def command(jobs_file: Path, results_file: Path, server: str | None, strict: bool, **values: Any) -> int:
    """Run a JSON Lines file of jobs, and append to RESULTS. Run it again to resume.

    Sampling flags are the defaults for jobs that do not set them.
    """
    local, remote, defaults = (given(declared, values) for declared in (Options, ClientOptions, Sampling))
    if stray := list(local if server else remote):
        flag = "--" + stray[0].replace("_", "-")
        raise InvalidArgument(f"{flag} has no effect {'with' if server else 'without'} --server; leave one of them out")
    Sampling(**defaults)  # a bad flag must not fail every job
    jobs = read_jobs(jobs_file)
    statuses: Counter[str] = Counter()
    with closing(Results(results_file)) as results:
        if pending := results.unanswered(jobs):
            with Client(server, **key_from_environment() | remote) if server else LLM(**local) as model:
                statuses = run_jobs(model, pending, results, defaults)
    earlier = len(jobs) - len(pending)
    log.info("%d jobs finished, %d failed, %d already had a result", statuses["finished"], statuses["failed"], earlier)
    return int(strict and bool(statuses["failed"] or results.failed_earlier(jobs)))
