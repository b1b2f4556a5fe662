"""Brings the results of a claimed job file up to date, and publishes them."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jaxllm.base.errors import InvalidArgument
from jaxllm.serve.batch.arrivals import version_of
from jaxllm.serve.batch.claims import Claim, ClaimLost
from jaxllm.serve.batch.files import Job, Results, read_jobs
from jaxllm.serve.batch.native import native_failure

log = logging.getLogger(__name__)

MAX_TRIES = 3

Run = Callable[[Sequence[Job], Results, Callable[[], bool]], Counter[str]]  # as `run_jobs`, with its `wanted`


class _Answers(Results):
    """Its faults are OSErrors, which a runner outlives."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        try:
            super().__init__(claim.answers)
        except InvalidArgument as error:
            raise OSError(str(error)) from None

    def add(self, job: Job, fields: dict[str, Any]) -> None:
        super().add(job, fields)
        if isinstance(job.request, dict):  # the others are made again at each try
            self._claim.progressed()

    def _cannot_write(self, error: OSError) -> Exception:
        return error


def answer_file(path: Path, results: Path, claim: Claim, run: Run) -> None:
    """If the file changes meanwhile, nothing is published, and the claim keeps the answers for its next version."""

    def wanted() -> bool:
        return not claim.lost and version_of(path) == claim.state.version

    earlier = claim.earlier_answers()
    claim.begin(_worth_keeping(earlier, ours=earlier != results))
    with closing(_Answers(claim)) as answers:
        try:
            jobs = _read(path, claim)
        except InvalidArgument as error:
            log.warning("%s", error)
            answers.add(Job(0, None), {"status": "failed", **native_failure(error, "the file")})
            jobs, pending, statuses = [], [], Counter(failed=1)
        else:
            statuses = run(pending := answers.unanswered(jobs), answers, wanted)
    if claim.lost:
        raise ClaimLost
    if statuses.total() < len(pending) or not wanted():
        log.info("%s was %s before its results were whole", path, "changed" if path.exists() else "removed")
        return
    claim.finish(statuses["failed"] + answers.failed_earlier(jobs), publish=not _same_lines(claim.answers, results))
    counts = statuses["finished"], statuses["failed"], len(jobs) - len(pending)
    log.info("%s: %d jobs finished, %d failed, %d already had a result", results, *counts)


def _read(path: Path, claim: Claim) -> list[Job]:
    if claim.state.tries > MAX_TRIES:  # even reading it may be what kills
        raise InvalidArgument(
            f"{MAX_TRIES} tries in a row at {path} ended with no new answer, as the runner or its model was lost or "
            "timed out, so its other jobs were not run; see the runners' logs, and touch the file to try again"
        )
    return read_jobs(path)


def _worth_keeping(path: Path, ours: bool) -> Iterator[bytes]:
    """The whole results, less the failures of what was no job: such a line may have been only half written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                result = json.loads(line)
                if isinstance(result["line"], int) and isinstance(result["request"], dict):
                    yield line.rstrip() + b"\n"
            except (ValueError, LookupError, TypeError, RecursionError):
                if line.strip() and not ours:
                    problem = f"line {number} of {path} is not a result of jaxllm batch; move that file away"
                    raise FileExistsError(problem) from None


def _same_lines(one: Path, other: Path) -> bool:
    with suppress(FileNotFoundError), one.open("rb") as first, other.open("rb") as second:
        return Counter(map(hash, first)) == Counter(map(hash, second))
    return False
