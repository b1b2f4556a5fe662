"""The table of `jaxllm generate --stats`: where each token's time went, and what it sent."""

import statistics
import timeit
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxllm.api.llm import LLM
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size
from jaxllm.engine.outputs import Chunk
from jaxllm.engine.step import SAMPLE
from jaxllm.planning.capacity import shares
from jaxllm.planning.footprint import Footprint
from jaxllm.runner.network import Network

_NOTE = (
    "* Estimated. Transfer is the time of the same exchanges with nothing computed between them, and compute is the "
    "rest.\n  Bytes are the first device's payload, without padding or TCP's headers. Token 1 includes the prompt."
)


def warm_up(llm: LLM, prompt: str) -> None:
    """Compile what the prompt will need, so that no token's time includes it."""
    llm.generate(prompt, max_tokens=2, ignore_eos=True)
    llm._engine.between_steps(llm._engine.forget_prefixes).result()


def token_table(llm: LLM, options: Options, chunks: Sequence[Chunk], moments: Sequence[float]) -> str:
    """`moments` are the start, and when each chunk came. Every process of the mesh must call it."""
    network, prompt = llm._runner.network, len(chunks[0].prompt_token_ids)
    plan, platform = network.plan, network.platform
    share = shares(llm.config, options, plan, platform)[0]
    logits = Footprint(llm.config, options, plan, platform == "cpu").logits() * (plan.shape.stages == 1)
    once = SAMPLE.itemsize * (plan.shape.size - 1) + logits
    costs = {
        tokens: (
            _transfer(network, tokens),
            *((size - logits) * tokens + once for size in (share.sent, share.received)),
        )
        for tokens in (prompt, 1)
    }
    rows: list[tuple[float, ...]] = []
    for start, end in pairwise(moments):
        transfer, sent, received = costs[1 if rows else prompt]
        total = end - start
        rows.append((total, max(total - transfer, 0), min(transfer, total), sent, received))
    lines = [f"{'token':>8}{'total ms':>12}{'compute* ms':>13}{'transfer* ms':>14}{'sent*':>11}{'received*':>11}"]
    lines += [_line(str(number), row) for number, row in enumerate(rows, 1)]
    mean = np.mean(rows[1:] or rows, axis=0)
    counted = "after the first token" if rows[1:] else "of one token"
    return "\n".join([*lines, f"{_line('average', mean)}   {counted}: {1 / mean[0]:.1f} tokens/s", _NOTE])


def _line(label: str, row: Sequence[float]) -> str:
    total, compute, transfer = (1000 * seconds for seconds in row[:3])
    return (
        f"{label:>8}{total:>12.2f}{compute:>13.2f}{transfer:>14.2f}{format_size(row[3]):>11}{format_size(row[4]):>11}"
    )


def _transfer(network: Network, tokens: int) -> float:
    """The seconds that a step's exchanges take by themselves."""
    links, plan = network.links, network.plan
    if plan.shape.size == 1:
        return 0.0

    def exchanges(x: jax.Array) -> jax.Array:
        sums = 2 * network.model.config.num_hidden_layers + 1
        x = lax.fori_loop(0, sums, lambda _, x: links.all_reduce(x, network.dtype) / plan.shape.tensor, x)
        for _ in range(plan.shape.stages - 1):
            x = links.to_next_stage(x.astype(network.dtype)).astype(jnp.float32)
        return links.from_last_device(links.all_gather(jnp.full((1, plan.splits["vocab"].width), x.sum())).sum(axis=1))

    whole, x = PartitionSpec(), np.ones((tokens, network.model.config.hidden_size), np.float32)
    with jax.set_mesh(network.mesh):
        mapped = jax.shard_map(exchanges, in_specs=whole, out_specs=whole, check_vma=False)
        program = jax.jit(mapped, compiler_options=network.links.compiler_options)
        return statistics.median(
            timeit.repeat(lambda: np.asarray(program(x)), number=1, repeat=6 if tokens > 1 else 16)[1:]
        )
