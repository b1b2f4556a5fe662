"""jaxllm bench"""

import json
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.base.options import Options
from jaxllm.base.sizes import format_size
from jaxllm.cli.flags import flags, given
from jaxllm.cli.measure import PERCENTILES, Workload, measure, measure_server
from jaxllm.cli.target import Target, target_flags


@click.command()
@click.argument("positional", metavar="[MODEL]", required=False)
@flags(Workload)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@target_flags(skip=("prefix_cache", "chat_template", "speculate", "draft_model"))
def command(positional: str | None, as_json: bool, **values: Any) -> None:
    """Measure prefill, decode and latency under load on this machine, without the prefix cache or speculation.

    With --server, measure that server as it is set up.
    """
    target, work = Target.read(values, positional), Workload(**given(Workload, values))
    with target.open(prefix_cache=False, speculate=False) as model:
        if isinstance(model, Client):
            result = measure_server(model, work)
        else:
            result = measure(model, Options(**target.arguments), work)
    click.echo(json.dumps(result, indent=2) if as_json else _report(result))


def _report(result: dict[str, Any]) -> str:
    work, load = result["workload"], result["load"]
    cache = f", {result['kv_dtype']} KV cache" if result["kv_dtype"] else ""  # an older server does not say
    lines = [
        "{model} on mesh {mesh} ({platform}, {kernels} kernels, {0}{1})".format(
            result["quantize"] or "not quantized", cache, **result
        ),
        "",
        f"Prefill  {result['prefill_tokens_per_second']:9,.1f} tokens/s  one prompt of {work['prompt_tokens']} tokens",
        f"Decode   {result['decode_tokens_per_second']:9,.1f} tokens/s  one stream{_reading(result)}",
        f"Load     {load['output_tokens_per_second']:9,.1f} tokens/s  {work['concurrency']} clients, "
        f"{work['requests']} requests of {work['prompt_tokens']} tokens in and {work['output_tokens']} out",
        "",
        "Latency under load, ms" + "".join(f"p{rank}".rjust(11) for rank in PERCENTILES),
    ]
    for name, times in load["seconds"].items():
        lines.append(f"  {name.replace('_', ' '):20}" + "".join(f"{1000 * time:11,.1f}" for time in times.values()))
    return "\n".join(lines)


def _reading(result: dict[str, Any]) -> str:
    if "memory_bytes_per_second" not in result:  # a server's cannot be measured from here
        return ""
    return (
        f", reading {format_size(result['weight_bytes_per_token'])} a token: {result['decode_share_of_bandwidth']:.0%} "
        f"of the measured memory bandwidth, {format_size(result['memory_bytes_per_second'])}/s"
    )
