"""From options to a running engine."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxllm.base.options import Options, Serving, public_name
from jaxllm.engine.engine import Engine
from jaxllm.engine.intake import Intake
from jaxllm.engine.router import Router, Served
from jaxllm.engine.step import Runner
from jaxllm.mesh.hosts import Hosts, all_hosts
from jaxllm.runner.opening import OpenedModel, open_model, open_tokenizer
from jaxllm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax.sharding import Mesh

log = logging.getLogger(__name__)


def start_engine(options: Options, serving: Serving | None = None) -> Served:
    """An engine on its own thread for each replica, all within this process."""
    if options.replica_count == 1:
        return make_engine(options, *load_model(options, serving is not None), serving or Serving())
    _, runners, intake = load_replicas(options, serving is not None)
    return make_router(options, runners, intake, serving or Serving())


def load_model(options: Options, serving: bool) -> tuple[Runner, Intake]:
    """Every process of the mesh calls it, and each gets a tokenizer."""
    hosts = all_hosts(options.mesh)
    if hosts.index:  # only the first process drafts
        options = replace(options, draft_model=None)
    opened, tokenizer = _open(options, serving, hosts)

    from jaxllm.runner.build import build_runner  # imports JAX, which `import jaxllm` must not

    runner = build_runner(opened, serving)
    _announce(options, runner)
    return runner, opened.intake(tokenizer, runner.limits.max_context)


def load_replicas(options: Options, serving: bool) -> tuple[list["Mesh"], Sequence[Runner], Intake]:
    """Every process calls it. Returns the meshes of all replicas, the runners of this process's, and their intake."""
    hosts = all_hosts(options.mesh, options.replicas)
    opened, tokenizer = _open(options, serving, hosts)

    from jaxllm.runner.replicas import build_replicas

    meshes, runners = build_replicas(opened, serving, hosts)
    for runner in runners:
        _announce(options, runner)
    context = min(hosts.gather(min(runner.limits.max_context for runner in runners)))
    return meshes, runners, opened.intake(tokenizer, context)


def _open(options: Options, serving: bool, hosts: Hosts) -> tuple[OpenedModel, Tokenizer | None]:
    opened = hosts.together(lambda: open_model(options))
    tokenizer = hosts.together(lambda: open_tokenizer(opened))
    if not serving:  # in a script every process tokenizes, and one that could not would leave the others waiting
        facts = {
            "having a tokenizer": bool(tokenizer),
            "having a chat template": bool(tokenizer and tokenizer.template),
        }
        hosts.check_same(facts, "give every process the same tokenizer files")
    return opened, tokenizer


def _announce(options: Options, runner: Runner) -> None:
    limits, description = runner.limits, runner.description
    log.info(
        "loaded %r on mesh %s (%s, %s kernels): max_context %d, KV cache of %d tokens",
        *(public_name(options.model), description.mesh, description.platform, description.kernels),
        *(limits.max_context, limits.kv_tokens),
    )


def make_engine(options: Options, runner: Runner, intake: Intake, serving: Serving) -> Engine:
    engine = Engine(runner, intake, options.prefix_cache, serving.max_queue, serving.queue_timeout, options.speculate)
    engine.start()
    return engine


def make_router(options: Options, runners: Sequence[Runner], intake: Intake, serving: Serving) -> Router:
    router = Router(intake, serving.max_queue)  # which counts the queue for all
    for runner in runners:
        router.offer(make_engine(options, runner, intake, replace(serving, max_queue=None)), True)
    return router
