"""jaxllm generate"""

import signal
import sys
import time
from typing import Any

import click

from jaxllm.api.llm import LLM
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.flags import flags, given, take_sampling
from jaxllm.cluster.join import ClusterOptions, find_cluster, join
from jaxllm.engine.sampling import Sampling


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompt", "prompt_flag", help="The same as PROMPT.")
@click.option("--stats", is_flag=True, help="Then print each token's time and traffic on standard error.")
@flags(Options)
@flags(Sampling, skip=("logprobs", "priority", "adapter"))
@flags(ClusterOptions)
def command(prompt: str | None, prompt_flag: str | None, stats: bool, **values: Any) -> None:
    """Continue PROMPT, or standard input, and print the text as it comes. Of several processes, the first prints."""
    sampling, options = Sampling(**take_sampling(values)), Options(**given(Options, values))
    if None not in (prompt, prompt_flag) and prompt != prompt_flag:
        raise InvalidArgument("two prompts were given, PROMPT and --prompt; give one, and name a model with --model")
    prompt = prompt_flag if prompt is None else prompt
    if prompt == "-" or (prompt is None and not sys.stdin.isatty()):
        prompt = sys.stdin.read().removeprefix("\ufeff")
    if not prompt:
        raise InvalidArgument("the prompt is empty; give one as an argument or on standard input")
    if (replicas := options.replica_count) > 1 and stats:
        raise InvalidArgument(f"--stats measures one mesh, but --replicas is {replicas}; leave one of them out")
    cluster = find_cluster(ClusterOptions(**given(ClusterOptions, values)))
    if cluster:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python cannot interrupt a wait for another process
    prints = cluster is None or join(cluster, options.mesh, replicas=replicas, heartbeat=30).process_id == 0
    with LLM(**vars(options)) as llm:
        if stats:
            from jaxllm.cli.stats import warm_up

            warm_up(llm, prompt)
        chunks, moments = [], [time.perf_counter()]
        for chunk in llm.stream(prompt, sampling=sampling):
            chunks.append(chunk)
            moments.append(time.perf_counter())
            click.echo(chunk.text * prints, nl=False, color=True)  # or click would drop escape codes
        click.echo(nl=prints)
        if stats:
            from jaxllm.cli.stats import token_table

            table = token_table(llm, options, chunks, moments)
            click.echo(table * prints, nl=prints, err=True)
