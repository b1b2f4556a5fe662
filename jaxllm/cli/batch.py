"""jaxllm batch"""

import logging
import signal
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import DEFAULT_MODEL, public_name
from jaxllm.cli.flags import flags, given, take_sampling
from jaxllm.cli.target import Target, target_flags
from jaxllm.engine.sampling import Sampling
from jaxllm.serve.batch.answers import Run
from jaxllm.serve.batch.files import Results, read_jobs
from jaxllm.serve.batch.openai import is_openai
from jaxllm.serve.batch.run import run_jobs
from jaxllm.serve.batch.watch import Watcher, WatchOptions

log = logging.getLogger(__name__)

_SERVER_PAUSE = 1.0  # seconds between tries at a server that is down


class _Terminated(BaseException):
    """By SIGTERM."""


@click.command("batch")
@click.argument("jobs_file", metavar="[JOBS]", type=Path, required=False)
@click.argument("results_file", metavar="[RESULTS]", type=Path, required=False)
@click.option("--strict", is_flag=True, help="Exit with status 1 if any job has failed, in this run or an earlier one.")
@click.option("--watch", metavar="DIR", type=Path, help="In place of JOBS: take job files as they appear in DIR.")
@flags(WatchOptions)
@target_flags()
@flags(Sampling, skip=("adapter",))
def command(jobs_file: Path | None, results_file: Path | None, strict: bool, watch: Path | None, **values: Any) -> int:
    """Run a JSON Lines file of jobs, ours or OpenAI's, and append to RESULTS. Run it again to resume.

    With --watch, RESULTS is a folder, DIR/results by default, and several runners may share the work.

    Sampling flags are the defaults for jobs that do not set them.
    """
    defaults, target, watching = take_sampling(values), Target.read(values), given(WatchOptions, values)
    Sampling(**defaults)  # a bad flag must not fail every job
    if watch:
        if results_file:
            raise click.UsageError("--watch DIR takes the place of JOBS; give only RESULTS beside it, or nothing")
        return _watch(watch, jobs_file or watch / "results", WatchOptions(**watching), target, defaults, strict)
    if watching:
        raise InvalidArgument(f"--{min(watching).replace('_', '-')} has no effect without --watch; leave it out")
    if not jobs_file or not results_file:
        raise click.UsageError(f"Missing argument '{'RESULTS' if jobs_file else 'JOBS'}'.")
    return _run_file(jobs_file, results_file, target, defaults, strict)


def _run_file(jobs_file: Path, results_file: Path, target: Target, defaults: dict[str, Any], strict: bool) -> int:
    jobs = read_jobs(jobs_file)
    statuses: Counter[str] = Counter()
    with closing(Results(results_file)) as results:
        if pending := results.unanswered(jobs):
            with target.open() as model:
                name = _local_name(target)
                if isinstance(model, Client) and any(is_openai(job.request) for job in pending):
                    name = model._status().model
                statuses = run_jobs(model, pending, results, defaults, name)
    earlier = len(jobs) - len(pending)
    log.info("%d jobs finished, %d failed, %d already had a result", statuses["finished"], statuses["failed"], earlier)
    return int(strict and bool(statuses["failed"] or results.failed_earlier(jobs)))


def _watch(
    folder: Path, results: Path, options: WatchOptions, target: Target, defaults: dict[str, Any], strict: bool
) -> int:
    def terminate(*_: object) -> None:
        raise _Terminated

    def ready() -> Run:
        name = _name_once_serving(model) if isinstance(model, Client) else _local_name(target)
        return lambda jobs, answers, wanted: run_jobs(model, jobs, answers, defaults, name, wanted)

    watcher, earlier = Watcher(folder, results, options), signal.signal(signal.SIGTERM, terminate)
    try:
        with target.open() as model:
            if not options.until_done:
                ready()  # a wrong key or address shows now, and not with the first file
            log.info("watching %s; results go to %s", folder, results)
            while True:
                try:
                    watcher.watch(ready)
                    break
                except Unavailable as error:
                    if not target.server:
                        raise
                    log.warning("%s", error)
                    time.sleep(_SERVER_PAUSE)
    except _Terminated:
        if options.until_done:
            return 128 + signal.SIGTERM
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return int(strict and watcher.failed > 0)


def _local_name(target: Target) -> str:
    return public_name(target.arguments.get("model", DEFAULT_MODEL))


def _name_once_serving(client: Client) -> str:
    said = None
    while True:
        try:
            if (status := client._status()).state == "serving":
                return status.model
            problem = f"it is {status.state}"
        except Unavailable as error:
            problem = str(error)
        if problem != said:
            log.warning("waiting for the server: %s", said := problem)
        time.sleep(_SERVER_PAUSE)
