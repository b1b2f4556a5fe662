"""jaxllm plan"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import click

from jaxllm.base.declare import real
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options, public_name
from jaxllm.base.sizes import format_size, parse_rate, parse_seconds, parse_size
from jaxllm.cli import plan_report as report
from jaxllm.cli.flags import flags, model_options
from jaxllm.mesh.net.survey import Link
from jaxllm.planning.capacity import USABLE, Device, choose_mesh, place, possible_shapes, roomier
from jaxllm.planning.footprint import float_format, quantization
from jaxllm.planning.replicas import beside_draft, compare_replicas
from jaxllm.planning.speed import GFLOPS, STREAMS, Cluster, Pace, decode_rate, quickest
from jaxllm.runner.opening import open_model

MAX_DEVICES = 1024
_CPU_PACE, _ACCELERATOR_PACE = Pace(2e10, 1e11), Pace(1e12, 5e13)
_USED = "model mesh dtype quantize kernels max_context kv_cache_tokens layers stage_layers partition_rules"
_USED += " kv_dtype sync_dtype revision adapter adapters max_adapters max_adapter_rank draft_model"


@click.command()
@click.argument("positional", metavar="[MODEL]", required=False)
@click.option("--devices", "count", type=click.IntRange(1, MAX_DEVICES), help="By default, one for each size given.")
@click.option(
    "--memory", required=True, multiple=True, help="Of each device, such as 16GB or 16GiB, or a list: 24GB,16GB."
)
@click.option(
    "--platform", type=click.Choice(["gpu", "tpu", "cpu"]), default="gpu", show_default=True, help="The kind of device."
)
@click.option("--devices-per-host", type=click.IntRange(1), help="By default 8 accelerators, or one CPU.")
@click.option("--latency", help="Between hosts, one way, such as 0.2ms or 50us. Speeds are then predicted.")
@click.option("--bandwidth", help="Between hosts, in a second, such as 10Gbit or 125MB. Speeds are then predicted.")
@click.option("--read-speed", help="Weights that a device reads in a second. By default 20GB, or 1TB on accelerators.")
@click.option("--gflops", type=float, help="Of a device. By default 200, or 100,000 on accelerators.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@flags(Options, skip=[field.name for field in dataclasses.fields(Options) if field.name not in _USED.split()])
def command(
    positional: str | None,
    count: int | None,
    memory: tuple[str, ...],
    platform: str,
    devices_per_host: int | None,
    latency: str | None,
    bandwidth: str | None,
    read_speed: str | None,
    gflops: float | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Show what each mesh would hold and send, recommend one, and compare replicas with splits. No weight is read."""
    options = model_options(values, positional)
    asked = parse_mesh(options.mesh) if options.mesh else None
    sizes = _sizes(memory, count, asked.size if asked else 1)
    if asked and asked.size > len(sizes):
        raise InvalidArgument(f"mesh {asked} needs {asked.size} devices, but there are {len(sizes)}; raise --devices")
    per_host = min(devices_per_host or (1 if platform == "cpu" else 8), len(sizes))
    link = Link(parse_seconds("--latency", latency or "0.1ms"), parse_rate("--bandwidth", bandwidth or "1Gbit"))
    usual = _CPU_PACE if platform == "cpu" else _ACCELERATOR_PACE
    read = parse_rate("--read-speed", read_speed) if read_speed else usual.read
    pace = Pace(read, usual.multiply if gflops is None else real(1e-3, 1e9)("--gflops", gflops) * GFLOPS)
    opened = open_model(options)
    options, config = opened.options, opened.config
    whole = [Device(size, index // per_host, platform) for index, size in enumerate(sizes)]
    devices = beside_draft(whole, opened.draft_bytes)
    cluster = Cluster(devices, pace, lambda *hosts: link) if latency or bandwidth or read_speed or gflops else None

    shapes = [asked] if asked else possible_shapes(config, options, len(devices))
    placements = {shape: place(config, options, devices, shape) for shape in shapes}
    best = other = failure = None
    try:
        best = choose_mesh(config, options, devices, spares=len(set(sizes)) > 1)
        best = quickest(config, options, cluster, best) if cluster else best
        placements[best.shape] = best
        other = roomier(config, options, devices, best)
    except InvalidArgument as error:
        failure = error  # the table shows by how much it fails

    rates = {
        shape: {streams: decode_rate(config, options, cluster, placement, streams) for streams in STREAMS}
        for shape, placement in placements.items()
        if cluster
    }
    replicas = None
    if best and len(devices) > per_host:
        replicas = compare_replicas(config, options, Cluster(whole, pace, lambda *hosts: link), opened.draft_bytes)
    if as_json:
        meshes = [report.mesh_json(placement, devices) for placement in placements.values()]
        for mesh, own in zip(meshes, rates.values(), strict=False):
            mesh["tokens_per_second"] = own
        found = {
            "recommended": str(best.shape) if best else None,
            "meshes": meshes,
            "roomier": report.mesh_json(other[0], devices) if other else None,
            "replicas": report.replicas_json(replicas) if replicas else None,
        }
        click.echo(json.dumps(found, indent=2))
    else:
        held = quantization(config, options) or float_format(config, options).name
        if held == "bfloat16" and not config.dtype:
            held = "16-bit weights assumed: its config names no dtype"
        part = f"{options.layers.start}:{options.layers.stop} of " if options.layers else ""
        click.echo(f"Model:   {public_name(options.model)} ({part}{config.num_hidden_layers} layers, {held})")
        if mixture := config.mixture:
            kept = f", held as {mixture.format}" if mixture.format and held != "float32" else ""
            click.echo(f"Experts: {mixture.experts} in a layer, of which a token uses {mixture.chosen}{kept}")
        click.echo(f"Devices: {len(devices)} x {platform}, {per_host} to a host (--platform, --devices-per-host)")
        if opened.draft:
            click.echo(f"Draft:   {opened.draft.source.name}, with {format_size(opened.draft_bytes)} of device 0")
        click.echo(f"Figures are for each device, and leave {1 - USABLE:.0%} of its memory to the runtime.\n")
        report.print_meshes(placements.values(), devices)
        if rates:
            report.print_rates(rates, link, pace)
        if replicas:
            report.print_replicas(replicas, link, pace)
        if best:
            click.echo("\n" + report.recommendation(best, len(devices)))
        if other:
            click.echo(report.alternative(*other))
    if failure:
        raise failure


def _sizes(memory: Sequence[str], count: int | None, default_count: int) -> list[int]:
    sizes = [parse_size("--memory", size) for size in ",".join(memory).split(",")]
    if len(sizes) == 1:
        sizes *= count or default_count
    if count not in (None, len(sizes)):
        raise InvalidArgument(f"--memory lists {len(sizes)} sizes for {count} devices; give one size, or {count}")
    if len(sizes) > MAX_DEVICES:
        raise InvalidArgument(f"at most {MAX_DEVICES} devices can be planned, got {len(sizes)}")
    return sizes
