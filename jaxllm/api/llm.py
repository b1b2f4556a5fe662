"""LLM: a loaded model."""

import inspect
import os
import weakref
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxllm.api.adapters import LocalAdapters
from jaxllm.api.lockstep import Lockstep, collective, collective_call
from jaxllm.api.methods import Methods
from jaxllm.api.prompts import split_prompts
from jaxllm.api.spread import Spread
from jaxllm.api.training import Training
from jaxllm.base.declare import check_names
from jaxllm.base.options import DEFAULT_MODEL, Options, Serving
from jaxllm.base.progress import Advance, no_progress
from jaxllm.engine.batch import Kind
from jaxllm.engine.calls import run_all, run_streaming
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.engine import Engine
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import SCORING, Ask, Prompt, TemplateKwargs
from jaxllm.engine.outputs import Chunk, Completion, Score, join_chunks, to_score
from jaxllm.engine.passes import Pass
from jaxllm.engine.request import Pinned, Request
from jaxllm.engine.router import Router, Served
from jaxllm.mesh.hosts import all_hosts
from jaxllm.models.config import ModelConfig
from jaxllm.runner.startup import load_model, load_replicas, make_router, start_engine
from jaxllm.text.tools import Tools

if TYPE_CHECKING:
    from jax.sharding import Mesh


class LLM(Methods, LocalAdapters, Training):
    """A model on a mesh of devices. Calls from several threads are safe, and share steps.

    Where the mesh spans several processes, all of them make the same calls, one at a time.

    `options` are the fields of `jaxllm.options.Options`.
    """

    __signature__ = inspect.signature(Options).replace(return_annotation=inspect.Signature.empty)

    def __init__(self, model: str | os.PathLike = DEFAULT_MODEL, **options: Any) -> None:
        self._engine = _start(model, options)
        self._close = weakref.finalize(self, self._engine.close)  # also at exit, before JAX is torn down

    def close(self) -> None:
        """Free the devices. Calls that are still running raise Unavailable."""
        self._close()

    @property
    def config(self) -> ModelConfig:
        return self._engine.intake.config

    @property
    def mesh(self) -> "Mesh":
        """With the axes "stage" and "tensor", after "data" if there are several replicas."""
        from jaxllm.mesh.devices import join_meshes

        own = [runner.network.mesh for runner in self._runners]
        return join_meshes(self._engine.meshes if isinstance(self._engine, Spread) else own)

    @property
    def partition_specs(self) -> dict[str, Any]:
        """The PartitionSpec of each parameter, by its dotted path in the model."""
        from jaxllm.mesh.rules import partition_spec

        model, rules = self._runner.network.model, self._runner.network.plan.rules
        held = {path: d for path, d in model.declarations().items() if self._runner.params[path] is not None}
        return {path: partition_spec(*d.axes, rules=rules) for path, d in held.items()}

    @property
    def _engines(self) -> list[Engine]:
        """Of the replicas that this process has devices in."""
        own = self._engine.own if isinstance(self._engine, Spread) else self._engine
        return own.engines if isinstance(own, Router) else [own]

    @property
    def _runners(self) -> list[Any]:
        return [engine.runner for engine in self._engines]

    @property
    def _runner(self) -> Any:
        return self._runners[0]

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._engine.intake.detokenize(token_ids)

    @collective
    def score(self, prompt: Prompt | Sequence[Prompt], *, adapter: str | None = None) -> Any:
        """A Score with the log-probability of each token given those before it. A list of prompts gives a list."""
        prompts, many = split_prompts(prompt)
        scoring = replace(SCORING, adapter=adapter)
        scores = [to_score(completion) for completion in self._answer(prompts, True, scoring, {}, None, None)]
        return scores if many else scores[0]

    def _complete(self, asks: Sequence[Ask], advance: Advance = no_progress) -> list[Completion]:
        requests = [request for ask in asks for request in self._engine.intake.generations(ask)]
        return [join_chunks(chunks) for chunks in self._run_all(requests, advance)]

    def _stream(self, ask: Ask) -> Generator[Chunk, None, None]:
        (request,) = self._engine.intake.generations(ask)
        engine = self._engine
        results = engine.run_streaming(request) if isinstance(engine, Spread) else run_streaming(engine, request)

        def chunks(held: LLM) -> Generator[Chunk, None, None]:  # so that the model outlives a temporary LLM
            yield from results

        return chunks(self)

    def _tokenize(
        self, text: Any, special: bool, template_kwargs: TemplateKwargs, tools: Tools | None, adapter: str | None
    ) -> list[int]:
        intake = self._engine.intake
        return intake.with_adapter(intake.adapters.find(adapter)).tokenize(text, special, template_kwargs, tools)

    def _embed(
        self, prompts: list[Any], pooling: str | None, normalize: bool, adapter: str | None, advance: Advance
    ) -> list[np.ndarray]:
        requests = [Embedding(self._engine.intake, prompt, pooling, normalize, adapter=adapter) for prompt in prompts]
        return [vector for (vector,) in self._run_all(requests, advance)]

    @collective
    def _score_endings(self, endings: Sequence[tuple[list[int], int]], adapter: str | None = None) -> list[Score]:
        """Score only the last so many tokens of each sequence, so that the rest can come from the prefix cache.

        The very last token is never run, so a sequence may have one more than `max_context`.
        """
        self._engine.intake.check_whole("scoring")
        kind, requests = Kind(0, self.config.num_hidden_layers), []
        chosen = self._engine.intake.adapters.find(adapter)
        for ids, count in endings:
            ids = self._engine.intake.token_ids(ids, "prompt")
            requests.append(Generation(kind, ids, SCORING, len(ids), (), unscored=max(len(ids) - count - 1, 0)))
            requests[-1].adapter = chosen
        return [to_score(join_chunks(chunks)) for chunks in self._run_all(requests)]

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        requests = [one.request(self._engine.intake) for one in passes]
        return [arrays for (arrays,) in self._run_all(requests)]

    def _run_all(self, requests: Sequence[Request], advance: Advance = no_progress) -> list[list[Any]]:
        engine = self._engine
        return engine.run_all(requests, advance) if isinstance(engine, Spread) else run_all(engine, requests, advance)

    def _open_session(
        self, timeout: float, idle_timeout: float
    ) -> tuple[Callable[[Pass], list[np.ndarray]], Callable[[], None]]:
        pinned = Pinned(idle_timeout)

        def run(one: Pass) -> list[np.ndarray]:
            request = one.request(self._engine.intake, pinned)
            request.timeout = timeout
            return self._run_all([request])[0][0]

        return run, lambda: self._engine.unpin(pinned)


def _start(model: str | os.PathLike, arguments: dict[str, Any]) -> Served | Spread:
    """Where the mesh spans processes, each has an engine of its own, and they move in step."""

    def read() -> Options:
        check_names(Options, arguments)
        return Options(model, **arguments)  # type: ignore[arg-type]

    hosts = all_hosts(arguments.get("mesh"), arguments.get("replicas"))
    if hosts.count == 1:
        return start_engine(read())
    with collective_call(hosts, "LLM", {}):
        options = hosts.together(read)
        count = hosts.together(lambda: options.replica_count)
        hosts.check_same({"replicas": count}, "give every process the same model and options")
        if count == 1:
            return Lockstep(hosts, *load_model(options, False), options)
        meshes, runners, intake = load_replicas(options, False)
        if (team := all_hosts(next(mesh for mesh in meshes if mesh.local_devices))).count > 1:
            return Spread(hosts, meshes, Lockstep(team, runners[0], intake, options))
        return Spread(hosts, meshes, make_router(options, runners, intake, Serving()))
