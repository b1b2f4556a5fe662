"""jaxllm bench"""

import json
from dataclasses import asdict
from typing import Any

import click

from jaxllm.api.client import Client
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.base.progress import progress
from jaxllm.base.sizes import format_size
from jaxllm.cli.checks import suite
from jaxllm.cli.checks.parts import Row
from jaxllm.cli.checks.report import make_report, markdown
from jaxllm.cli.flags import flags, given
from jaxllm.cli.measure import PERCENTILES, Workload, measure, measure_server
from jaxllm.cli.target import Target, target_flags


@click.command()
@click.argument("positional", metavar="[MODEL]", required=False)
@flags(Workload)
@click.option(
    "--check",
    is_flag=True,
    help="Verify this machine's devices and kernels, with no model, and print a report for a bug tracker.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@target_flags(skip=("prefix_cache", "chat_template", "speculate", "draft_model"))
def command(positional: str | None, check: bool, as_json: bool, **values: Any) -> int:
    """Measure prefill, decode and latency under load on this machine, without the prefix cache or speculation.

    With --server, measure that server as it is set up.
    """
    if check:
        return _check(positional, as_json, values)
    target, work = Target.read(values, positional), Workload(**given(Workload, values))
    with target.open(prefix_cache=False, speculate=False) as model:
        if isinstance(model, Client):
            result = measure_server(model, work)
        else:
            result = measure(model, Options(**target.arguments), work)
    click.echo(json.dumps(result, indent=2) if as_json else _report(result))
    return 0


def _check(model: str | None, as_json: bool, values: dict[str, Any]) -> int:
    kernels = Options(kernels=values.pop("kernels") or "auto").kernels
    stray = [f"--{name.replace('_', '-')}" for name, value in values.items() if value not in (None, ())]
    if model or stray:
        raise InvalidArgument(
            f"{stray[0] if stray else 'a model'} has no effect with --check, which brings its own models and takes "
            "only --kernels and --json; leave one of them out"
        )
    rows: list[Row] = []
    with progress("Checking"):
        suite.check(kernels, rows.append)
    report = make_report(rows)
    click.echo(json.dumps(asdict(report), indent=2) if as_json else markdown(report))
    return 0 if report.passed else 1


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
