"""From options to a running engine."""

import logging
from dataclasses import replace

from jaxllm.base.options import Options, Serving, public_name
from jaxllm.engine.engine import Engine
from jaxllm.engine.intake import Intake
from jaxllm.engine.step import Runner
from jaxllm.mesh.hosts import all_hosts
from jaxllm.runner.opening import open_model, open_tokenizer

log = logging.getLogger(__name__)


def start_engine(options: Options, serving: Serving | None = None) -> Engine:
    """An engine on its own thread, for a mesh within this process."""
    return make_engine(options, *load_model(options, serving is not None), serving or Serving())


def load_model(options: Options, serving: bool) -> tuple[Runner, Intake]:
    """Every process of the mesh calls it, and each gets a tokenizer."""
    hosts = all_hosts(options.mesh)
    if hosts.index:  # only the first process drafts
        options = replace(options, draft_model=None)
    opened = hosts.together(lambda: open_model(options))
    tokenizer = hosts.together(lambda: open_tokenizer(opened))
    if not serving:  # in a script every process tokenizes, and one that could not would leave the others waiting
        facts = {
            "having a tokenizer": bool(tokenizer),
            "having a chat template": bool(tokenizer and tokenizer.template),
        }
        hosts.check_same(facts, "give every process the same tokenizer files")

    from jaxllm.runner.build import build_runner  # imports JAX, which `import jaxllm` must not

    runner = build_runner(opened, serving)
    limits, description = runner.limits, runner.description
    log.info(
        "loaded %r on mesh %s (%s, %s kernels): max_context %d, KV cache of %d tokens",
        *(public_name(options.model), description.mesh, description.platform, description.kernels),
        *(limits.max_context, limits.kv_tokens),
    )
    return runner, opened.intake(tokenizer, limits.max_context)


def make_engine(options: Options, runner: Runner, intake: Intake, serving: Serving) -> Engine:
    engine = Engine(runner, intake, options.prefix_cache, serving.max_queue, serving.queue_timeout, options.speculate)
    engine.start()
    return engine
