"""The table of `jaxllm generate --stats`: where each token's time went, and what it sent."""

import functools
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
from jaxllm.mesh.hosts import all_hosts
from jaxllm.mesh.links import LEDGER
from jaxllm.planning.capacity import shares
from jaxllm.planning.footprint import Footprint
from jaxllm.runner.network import Network

Cost = tuple[float, float, float]  # of one call: the seconds of transfer, and the bytes sent and received

_MEASURED = (
    "Transfer is the first device's time in exchanges, less the time that later stages computed. It includes waiting\n"
    "for a slower device. Bytes are that device's, without TCP's headers. Token 1 includes the prompt."
)
_ESTIMATED = (
    "* Estimated, as XLA's collectives cannot be timed. Transfer is the time of the same exchanges by themselves.\n"
    "  Bytes are the first device's payload, without padding or TCP's headers. Token 1 includes the prompt."
)


def warm_up(llm: LLM, prompt: str) -> None:
    """Compile what the prompt will need, so that no token's time includes it, and start to keep ledgers."""
    llm.generate(prompt, max_tokens=2, ignore_eos=True)
    if llm._runner._draft:
        llm._runner._draft.runner.compile_all(heads=False)
    for width in (4, 16):  # of steps with drafts
        llm.generate([0] * min(width, llm._engine.intake.max_context), max_tokens=1)
    (engine,) = llm._engines
    engine.between_steps(engine.forget_prefixes).result()
    llm._runner.ledgers = []


def token_table(llm: LLM, options: Options, chunks: Sequence[Chunk], moments: Sequence[float]) -> str:
    """`moments` are the start, and when each chunk came. Every process of the mesh must call it."""
    network, steps = llm._runner.network, [step for _, step in llm._runner.ledgers]
    if estimated := network.links.name != "native" and network.mesh.size > 1:
        estimate = functools.cache(functools.partial(_estimate, llm, options))
        calls = [estimate(len(step.tokens), len(step.rows)) if step else (0, 0, 0) for step in steps]
    else:
        calls = _measured(llm) if network.mesh.size > 1 else []
    # A call's cost goes to the first token that comes of it. Accepted drafts follow that token for nothing.
    costs, prompt, token = np.zeros((len(chunks), 3)), len(chunks[0].prompt_token_ids), 0
    for cost, step in zip(calls, steps, strict=False):
        token = max(int(step.positions[0]) + 1 - prompt, 0) if step else token
        if token < len(chunks):
            costs[token] += cost
    rows = [
        (end - start, max(end - start - transfer, 0), min(transfer, end - start), sent, received)
        for (start, end), (transfer, sent, received) in zip(pairwise(moments), costs.clip(0), strict=False)
    ]
    titles = [title + "*" * estimated for title in ("compute", "transfer", "sent", "received")]
    lines = ["{:>8}{:>12}{:>10} ms{:>11} ms{:>11}{:>11}".format("token", "total ms", *titles)]
    lines += [_line(str(number), row) for number, row in enumerate(rows, 1)]
    mean = np.mean(rows[1:] or rows, axis=0)
    counted = "after the first token" if rows[1:] else "of one token"
    average = f"{_line('average', mean)}   {counted}: {1 / mean[0]:.1f} tokens/s"
    return "\n".join([*lines, average, _ESTIMATED if estimated else _MEASURED])


def _measured(llm: LLM) -> list[Cost]:
    """Of each call, from the ledgers that the devices kept."""
    network, calls = llm._runner.network, llm._runner.ledgers
    own = [[np.asarray(shard.data)[0].tolist() for shard in ledgers.addressable_shards] for ledgers, _ in calls]
    everyone = all_hosts(network.mesh).gather(own)
    costs = []
    for parts in zip(*everyone, strict=False):
        devices = np.array(sorted(tuple(ledger) for part in parts for ledger in part), LEDGER)
        first, *later = devices[:: network.plan.shape.tensor]
        waited = int(first["inside"]) - sum(int(stage["between"]) for stage in later)
        costs.append((waited / 1e6, float(first["sent"]), float(first["received"])))
    return costs


def _estimate(llm: LLM, options: Options, tokens: int, rows: int) -> Cost:
    network = llm._runner.network
    plan, platform = network.plan, network.platform
    share = shares(llm.config, options, plan, platform)[0]
    cost = Footprint(llm.config, options, plan, platform == "cpu")
    logits = cost.logits() * (plan.shape.stages == 1)
    for_a_row = logits + SAMPLE.itemsize * (plan.shape.size - 1) * (plan.shape.stages > 1 or not network.alike)
    sent, received = ((size - logits) * tokens + for_a_row * rows for size in (share.sent, share.received))
    return _transfer(network, cost, tokens), sent, received


def _line(label: str, row: Sequence[float]) -> str:
    total, compute, transfer = (1000 * seconds for seconds in row[:3])
    return (
        f"{label:>8}{total:>12.2f}{compute:>13.2f}{transfer:>14.2f}{format_size(row[3]):>11}{format_size(row[4]):>11}"
    )


def _transfer(network: Network, cost: Footprint, tokens: int) -> float:
    """The seconds that a step's exchanges take by themselves."""
    links, plan = network.links, network.plan

    def exchanges(x: jax.Array) -> jax.Array:
        sums, live = sum(len(cost.sums(stage)) for stage in range(plan.shape.stages)), jnp.int32(tokens)
        x = lax.fori_loop(0, sums, lambda _, x: links.all_reduce(lambda x, _: x, x, live, network.dtype), x)
        for _ in range(plan.shape.stages - 1):
            x = links.to_next_stage(x.astype(network.dtype), live, live)().astype(jnp.float32)
        logits = jnp.full((1, plan.splits["vocab"].width), x.sum())
        logits = links.all_gather(logits, live) if cost.logits() else logits
        return links.from_last_device(logits.sum(axis=1, keepdims=True), live)

    whole, x = PartitionSpec(), np.zeros((tokens, network.model.config.hidden_size), np.float32)
    with jax.set_mesh(network.mesh):
        mapped = jax.shard_map(exchanges, in_specs=whole, out_specs=whole, check_vma=False)
        program = jax.jit(mapped, compiler_options=network.links.compiler_options)
        return statistics.median(
            timeit.repeat(lambda: np.asarray(program(x)), number=1, repeat=6 if tokens > 1 else 16)[1:]
        )
