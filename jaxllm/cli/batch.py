"""jaxllm batch"""

import logging
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.base.options import DEFAULT_MODEL, public_name
from jaxllm.cli.flags import flags, given
from jaxllm.cli.target import Target, target_flags
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.batch.files import Results, read_jobs
from jaxllm.serve.batch.openai import is_openai
from jaxllm.serve.batch.run import run_jobs

log = logging.getLogger(__name__)


@click.command("batch")
@click.argument("jobs_file", metavar="JOBS", type=Path)
@click.argument("results_file", metavar="RESULTS", type=Path)
@click.option("--strict", is_flag=True, help="Exit with status 1 if any job has failed, in this run or an earlier one.")
@target_flags()
@flags(Sampling)
def command(jobs_file: Path, results_file: Path, strict: bool, **values: Any) -> int:
    """Run a JSON Lines file of jobs, ours or OpenAI's, and append to RESULTS. Run it again to resume.

    Sampling flags are the defaults for jobs that do not set them.
    """
    target, defaults = Target.read(values), given(Sampling, values)
    Sampling(**defaults)  # a bad flag must not fail every job
    jobs = read_jobs(jobs_file)
    statuses: Counter[str] = Counter()
    with closing(Results(results_file)) as results:
        if pending := results.unanswered(jobs):
            with target.open() as model:
                name = public_name(target.arguments.get("model", DEFAULT_MODEL))
                if isinstance(model, Client) and any(is_openai(job.request) for job in pending):
                    name = model._status().model
                statuses = run_jobs(model, pending, results, defaults, name)
    earlier = len(jobs) - len(pending)
    log.info("%d jobs finished, %d failed, %d already had a result", statuses["finished"], statuses["failed"], earlier)
    return int(strict and bool(statuses["failed"] or results.failed_earlier(jobs)))
