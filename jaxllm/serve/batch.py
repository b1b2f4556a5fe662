"""Runs the jobs of a file together, on an LLM or through a Client."""

import logging
import queue
import random
import reprlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Annotated, Any

from pydantic import Field, InstanceOf, WithJsonSchema

from jaxllm.api.prompts import samplings, split_conversations, split_prompts
from jaxllm.api.rpc.outcomes import Unauthenticated
from jaxllm.base.errors import InvalidArgument, JaxllmError, Overloaded, as_jaxllm_error
from jaxllm.base.progress import progress
from jaxllm.engine.intake import is_chat
from jaxllm.engine.outputs import Completion
from jaxllm.engine.sampling import SAMPLING_NAMES
from jaxllm.serve.body import CONVERSATION_SCHEMA, UNSUPPORTED, Body
from jaxllm.serve.jobs import Job, Results
from jaxllm.text.chat import check_kwargs

log = logging.getLogger(__name__)

_HTTP_ONLY: dict[str, tuple[Any, ...]] = {
    **{"n": (1,), "best_of": (1,), "max_completion_tokens": (), "top_logprobs": (0,), "sampling": ()},
    **{"chat_template_kwargs": ({},), "add_generation_prompt": (True,), "continue_final_message": (False,)},
    "add_special_tokens": (),
    "return_tokens_as_token_ids": (False,),
}
MAX_PROMPTS = 65_536  # in one job
_IDS_SCHEMA = {"type": "array", "items": {"type": "integer"}}
_IN_FLIGHT = 256  # prompts; no fewer than an engine runs at once by default
_LONGEST_PAUSE = 2.0  # seconds between tries while a server is overloaded


def _one_or_many(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema, "maxItems": MAX_PROMPTS}]}


class JobBody(Body):
    """Prompts are checked one by one as they run, so that an error can say which is at fault."""

    unsupported = UNSUPPORTED | _HTTP_ONLY
    spellings = (*SAMPLING_NAMES, "id", "prompt", "messages", "template_kwargs")

    id: Any = None
    prompt: Annotated[Any, WithJsonSchema(_one_or_many({"anyOf": [{"type": "string"}, _IDS_SCHEMA]}))] = None
    messages: Annotated[Any, WithJsonSchema(_one_or_many(CONVERSATION_SCHEMA))] = None
    template_kwargs: InstanceOf[dict] = Field(default_factory=dict, description="an object")


@dataclass
class _Running:
    job: Job
    count: int
    answers: dict[int, Completion | JaxllmError] = field(default_factory=dict)


def run_jobs(model: Any, jobs: Sequence[Job], results: Results, defaults: Mapping[str, Any]) -> Counter[str]:
    """Write each job's result as it ends, and count the statuses. An error that is not the job's fault is raised."""
    keys = {key for job in jobs if not job.error for key in job.request}
    if extras := sorted(keys - {*JobBody.model_fields, *_HTTP_ONLY}):
        log.warning("these keys are not options, and are only copied to the results: %.300r", extras[:100])
    statuses: Counter[str] = Counter()
    ended: queue.SimpleQueue = queue.SimpleQueue()
    pool, in_flight = ThreadPoolExecutor(_IN_FLIGHT), 0

    def record(job: Job, result: dict[str, Any]) -> None:
        results.add(job, result)
        statuses[result["status"]] += 1
        if result["error"]:
            log.warning("%s", result["error"])
        advance(1)

    def collect() -> None:
        running, index, future = ended.get()
        running.answers[index] = future.result()
        if len(running.answers) == running.count:
            record(running.job, _result(running.job, [running.answers[i] for i in range(running.count)]))

    try:
        with progress("Running jobs", len(jobs)) as advance:
            for job in jobs:
                try:
                    tasks = _tasks(model, job, defaults)
                except Exception as error:
                    record(job, _result(job, [as_jaxllm_error(error)]))
                    continue
                running = _Running(job, len(tasks))
                for index, task in enumerate(tasks):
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


def _tasks(model: Any, job: Job, defaults: Mapping[str, Any]) -> list[Callable[[], Completion]]:
    """One task for each prompt, so that a long list neither holds up the others nor overflows a queue."""
    if job.error:
        raise InvalidArgument(job.error)
    body = JobBody.read(job.request)
    prompt, messages = body.prompt, body.messages
    if (prompt is None) == (messages is None):
        raise InvalidArgument(f"a job needs either prompt or messages, and this has {reprlib.repr([*job.request])}")
    prompts, _ = split_prompts(prompt) if messages is None else split_conversations(messages)
    if len(prompts) > MAX_PROMPTS:
        raise InvalidArgument(f"the job has {len(prompts)} prompts; give at most {MAX_PROMPTS} on a line")
    if any(split_prompts(one)[1] for one in prompts):
        raise InvalidArgument("prompt is nested too deeply; give a string, a list of token ids, or a list of either")
    template_kwargs = body.with_thinking(body.template_kwargs)
    if messages is None:
        check_kwargs(template_kwargs)  # no template reads them, but their limits hold
    chat = partial(model.chat, template_kwargs=template_kwargs)  # also for a conversation that is given as a prompt
    chosen = samplings(len(prompts), None, {**defaults, **body.sampling_options()})
    return [
        partial(chat if is_chat(one) else model.generate, one, sampling=sampling)
        for one, sampling in zip(prompts, chosen, strict=True)
    ]


def _answer(task: Callable[[], Completion]) -> Completion | JaxllmError:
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
            if isinstance(own := as_jaxllm_error(error), InvalidArgument) or own.code == JaxllmError.code:
                return own
            raise


def _result(job: Job, answers: list[Any]) -> dict[str, Any]:
    for index, answer in enumerate(answers):
        if isinstance(answer, JaxllmError):
            place = f"line {job.line}" + (f", prompt {index}" if len(answers) > 1 else "")
            return {"status": "failed", "error": f"{place}: {answer}", "choices": [], "compute_seconds": 0.0}
    choices = []
    for index, answer in enumerate(answers):
        values = {name: value for name, value in asdict(answer).items() if value is not None and name != "timing"}
        if answer.prompt_logprobs is None:
            del values["prompt_token_ids"]
        choices.append({"index": index, **values})
    seconds = max(answer.timing.total - answer.timing.queued for answer in answers)
    return {"status": "finished", "error": None, "choices": choices, "compute_seconds": round(seconds, 6)}
