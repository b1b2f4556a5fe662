"""Runs the jobs of a file together, on an LLM or through a Client."""

import logging
import queue
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from jaxllm.api.rpc.outcomes import Unauthenticated
from jaxllm.base.errors import InvalidArgument, JaxllmError, Overloaded, as_jaxllm_error
from jaxllm.base.progress import progress
from jaxllm.engine.intake import NOT_HELD
from jaxllm.serve.batch.files import Job, Results
from jaxllm.serve.batch.native import native_failure, native_work, warn_of_columns
from jaxllm.serve.batch.openai import is_openai, model_named, openai_failure, openai_work
from jaxllm.serve.batch.work import Work

log = logging.getLogger(__name__)

_IN_FLIGHT = 256  # prompts; no fewer than an engine runs at once by default
_LONGEST_PAUSE = 2.0  # seconds between tries while a server is overloaded


@dataclass
class _Running:
    job: Job
    work: Work
    answers: dict[int, Any] = field(default_factory=dict)  # what each task returned, or its JaxllmError


def run_jobs(
    model: Any,
    jobs: Sequence[Job],
    results: Results,
    defaults: Mapping[str, Any],
    name: str = "",
    wanted: Callable[[], bool] = lambda: True,
) -> Counter[str]:
    """Write each job's result as it ends, and count the statuses. An error that is not the job's fault is raised.

    `name` is the model's, for the replies that state it. Once `wanted` is false, no more jobs are started.
    """
    warn_of_columns([job.request for job in jobs if not job.error and not is_openai(job.request)])
    others = {model_named(job.request) for job in jobs if not job.error} - {None, name}
    adapters = model.adapters if others or "adapter" in defaults else []
    if "adapter" in defaults and defaults["adapter"] not in adapters:
        raise InvalidArgument(f"--adapter is {defaults['adapter']!r}, but the server has {adapters or 'no adapters'}")
    statuses: Counter[str] = Counter()
    ended: queue.SimpleQueue = queue.SimpleQueue()
    pool, in_flight = ThreadPoolExecutor(_IN_FLIGHT), 0

    def record(job: Job, status: str, fields: dict[str, Any]) -> None:
        own = {"custom_id": job.request.get("custom_id")} if is_openai(job.request) else {}
        results.add(job, {"status": status, **own, **fields})
        statuses[status] += 1
        advance(1)

    def fail(job: Job, error: Exception, prompt: int | None = None) -> None:
        error, place = as_jaxllm_error(error), f"line {job.line}" + ("" if prompt is None else f", prompt {prompt}")
        record(job, "failed", (openai_failure if is_openai(job.request) else native_failure)(error, place))
        log.warning("%s: %s", place, error)

    def collect() -> None:
        running, index, future = ended.get()
        running.answers[index] = future.result()
        if len(running.answers) < len(running.work.tasks):
            return None
        answers = [answer for _, answer in sorted(running.answers.items())]
        for index, answer in enumerate(answers):
            if isinstance(answer, JaxllmError):
                return fail(running.job, answer, index if len(answers) > 1 else None)
        try:
            fields = running.work.result(answers)
        except InvalidArgument as error:
            return fail(running.job, error)
        return record(running.job, "finished", fields)

    try:
        with progress("Running jobs", len(jobs)) as advance:
            for job in takewhile(lambda _: wanted(), jobs):
                try:
                    running = _Running(job, _work(model, name, adapters, job, defaults))
                except Exception as error:
                    fail(job, error)
                    continue
                for index, task in enumerate(running.work.tasks):
                    pool.submit(_answer, task).add_done_callback(partial(lambda *item: ended.put(item), running, index))
                    in_flight += 1
                    while in_flight >= _IN_FLIGHT or not ended.empty():
                        collect()
                        in_flight -= 1
            for _ in range(in_flight):
                collect()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # closing the model ends the calls in progress
    return statuses


def _work(model: Any, name: str, adapters: Sequence[str], job: Job, defaults: Mapping[str, Any]) -> Work:
    if job.error:
        raise InvalidArgument(job.error)
    if is_openai(job.request):
        return openai_work(model, name, adapters, job.request, defaults)
    return native_work(model, job.request, defaults)


def _answer(task: Callable[[], Any]) -> Any:
    pause = 0.1
    while True:
        try:
            return task()
        except Overloaded:
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        except Unauthenticated:
            raise
        except Exception as error:
            own = as_jaxllm_error(error)
            if (isinstance(own, InvalidArgument) and own.code != NOT_HELD) or own.code == JaxllmError.code:
                return own
            raise
