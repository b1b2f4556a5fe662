"""What `jaxllm plan` found, as tables and as JSON."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click

from jaxllm.base.mesh_shape import MeshShape
from jaxllm.base.sizes import format_size
from jaxllm.mesh.net.survey import Link
from jaxllm.planning.capacity import Device, Placement
from jaxllm.planning.replicas import MANY_STREAMS, Comparison, Fleet
from jaxllm.planning.speed import GFLOPS, STREAMS, Pace

_COLUMNS = ("mesh", "devices", "layers", "weights", "padding", "read/token", "KV/token", "KV tokens", "sent/token", "")


def print_meshes(placements: Iterable[Placement], devices: Sequence[Device]) -> None:
    _print_table([_COLUMNS, *(row for placement in placements for row in _rows(placement, devices))])


def _rows(placement: Placement, devices: Sequence[Device]) -> Iterator[tuple[str, ...]]:
    """One for each run of devices with the same figures."""
    figures = {
        index: (
            str(len(share.layers)),
            *map(format_size, (share.weights, share.padding, share.read, share.kv_per_token)),
            f"{share.kv_tokens(devices[index].memory):,}",
            format_size(share.sent),
        )
        for index, share in zip(placement.devices, placement.shares, strict=True)
    }
    notes = {
        "does not fit": not placement.fits,
        "little room for the KV cache": placement.fits and not placement.roomy,
        "a stage spans hosts": placement.crosses_hosts,
        "whole experts": _experts(placement) == "experts",
        "sliced experts": _experts(placement) == "expert_mlp",
    }
    mesh, note = str(placement.shape), "; ".join(text for text, holds in notes.items() if holds)
    for cells, run in itertools.groupby(figures, figures.__getitem__):
        first, *others = run
        yield mesh, f"{first}-{others[-1]}" if others else str(first), *cells, note
        mesh = note = ""


def _experts(placement: Placement) -> str | None:
    """The axis by which a stage's devices divide the experts, if they do."""
    plan = placement.plan
    divided = (axis for axis in ("experts", "expert_mlp") if axis in plan.splits and plan.rules[axis])
    return next(divided, None) if plan.shape.tensor > 1 else None


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for mesh, *cells, note in rows:
        click.echo("  ".join([mesh.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), note]).rstrip())


def _assuming(link: Link, pace: Pace) -> str:
    reach = f"reach {pace.multiply / GFLOPS:,.0f} GFLOPS"
    return f"on links of {link},\nwith devices that read {format_size(pace.read)}/s and {reach}"


def print_rates(rates: dict[MeshShape, dict[int, float]], link: Link, pace: Pace) -> None:
    click.echo(f"\nPredicted tokens a second, {_assuming(link, pace)}:\n")
    titles = ("mesh", *(f"{streams} stream{'s' * (streams > 1)}" for streams in STREAMS), "")
    _print_table([titles, *((str(shape), *(f"{r:,.1f}" for r in own.values()), "") for shape, own in rates.items())])


def print_replicas(comparison: Comparison, link: Link, pace: Pace) -> None:
    click.echo(f"\nReplicas or splits, estimated {_assuming(link, pace)}:\n")
    titles = ("replicas", "mesh of each", "KV tokens each", "ms/token, 1 stream", f"tokens/s, {MANY_STREAMS} streams")
    _print_table([(*titles, ""), *(_fleet_row(fleet, comparison.auto) for fleet in comparison.fleets)])
    latency, throughput = _serve_flags(comparison.for_latency), _serve_flags(comparison.for_throughput)
    if latency == throughput:
        click.echo(f"\nBest for latency and for throughput: serve {latency}")
    else:
        click.echo(f"\nBest for latency: serve {latency}. For throughput: serve {throughput}")


def _fleet_row(fleet: Fleet, auto: int) -> tuple[str, ...]:
    if not fleet.fits:
        return str(fleet.count), "-", "-", "-", "-", "does not fit"
    kv_tokens = min(replica.placement.kv_tokens for replica in fleet.replicas)
    figures = f"{kv_tokens:,}", f"{1000 * fleet.latency:,.1f}", f"{fleet.throughput:,.1f}"
    notes = {"--replicas auto": fleet.count == auto, "little room for the KV cache": not fleet.roomy}
    return str(fleet.count), " or ".join(_shapes(fleet)), *figures, "; ".join(filter(notes.__getitem__, notes))


def _shapes(fleet: Fleet) -> list[str]:
    return list(dict.fromkeys(str(replica.placement.shape) for replica in fleet.replicas))


def _serve_flags(fleet: Fleet) -> str:
    shape, *others = _shapes(fleet)
    return f"--replicas {fleet.count}" + ("" if others else f" --mesh {shape}")


def recommendation(best: Placement, count: int) -> str:
    text = f"Recommended: --mesh {best.shape}"
    if best.shape.stages > 1:
        text += " --stage-layers " + ",".join(map(str, best.stage_layers))
    if best.shape.size < count:
        text += f" on device{'s' * (best.shape.size > 1)} {', '.join(map(str, best.devices))}"
    longer = f", and so for a sequence of {best.context:,}" if best.context > best.kv_tokens else ""
    return f"{text}\nIt has room for {best.kv_tokens:,} tokens of KV cache{longer}."


def alternative(other: Placement, slowdown: float) -> str:
    layers = ",".join(map(str, other.stage_layers))
    cost = f", but its slowest stage takes {slowdown - 1:.0%} longer" if slowdown >= 1.005 else ""
    return f"--stage-layers {layers} has room for {other.kv_tokens:,}{cost}."


def mesh_json(placement: Placement, devices: Sequence[Device]) -> dict[str, Any]:
    return {
        "mesh": str(placement.shape),
        **{
            name: getattr(placement, name) for name in ("stage_layers", "fits", "crosses_hosts", "kv_tokens", "context")
        },
        "experts_divided_by": _experts(placement),
        "devices": [
            {"device": index, **vars(share)}
            | {"layers": list(share.layers), "kv_tokens": share.kv_tokens(devices[index].memory)}
            for index, share in zip(placement.devices, placement.shares, strict=True)
        ],
    }


def replicas_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "streams": MANY_STREAMS,
        "auto": comparison.auto,
        "best_for_latency": comparison.for_latency.count,
        "best_for_throughput": comparison.for_throughput.count,
        "choices": [_fleet_json(fleet) for fleet in comparison.fleets],
    }


def _fleet_json(fleet: Fleet) -> dict[str, Any]:
    return {
        "replicas": fleet.count,
        "fits": fleet.fits,
        "roomy": fleet.roomy,
        "seconds_per_token": fleet.latency if fleet.fits else None,
        "tokens_per_second": fleet.throughput if fleet.fits else None,
        "meshes": [
            {"hosts": replica.hosts, "mesh": str(replica.placement.shape)}
            | {name: getattr(replica.placement, name) for name in ("stage_layers", "kv_tokens")}
            for replica in fleet.replicas
        ],
    }
