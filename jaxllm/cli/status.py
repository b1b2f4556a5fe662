"""jaxllm status"""

import json
from datetime import timedelta
from typing import Any

import click

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.connection import Connection
from jaxllm.api.rpc.options import DEFAULT_PORT, ClientOptions, key_from_environment
from jaxllm.cli.flags import flags, given


@click.command("status")
@click.argument("address", default=f"127.0.0.1:{DEFAULT_PORT}")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@flags(ClientOptions)
def command(address: str, as_json: bool, **values: Any) -> int:
    """Show what the server at ADDRESS is doing. The exit status is 0 only if it is serving."""
    options: dict[str, Any] = {"timeout": 10, **key_from_environment(), **given(ClientOptions, values)}
    connection = Connection(address, ClientOptions(**options))
    try:
        status = connection.call("Status", pb.StatusRequest())
    finally:
        connection.close()
    if as_json:
        click.echo(json.dumps(_plain(status)))
    else:
        replicas = [(f"replica {replica.number}", _describe_replica(replica)) for replica in status.replicas]
        workers = [("worker", _describe(worker)) for worker in status.workers]
        for name, text in [*_rows(status).items(), *replicas, *workers]:
            click.echo(f"{name:<14}{text}")
    return int(status.state != "serving")


def _plain(value: Any) -> Any:
    """Unlike protobuf's own JSON, this keeps zeros, and keeps 64-bit integers as numbers."""
    if isinstance(value, str | int | float):
        return value
    if not hasattr(value, "DESCRIPTOR"):
        return [_plain(item) for item in value]
    present = [field.name for field in value.DESCRIPTOR.fields if not field.has_presence or value.HasField(field.name)]
    return {name: _plain(getattr(value, name)) for name in present}


def _rows(status: pb.StatusResponse) -> dict[str, str]:
    rows = {
        "state": f"{status.state}, up {timedelta(seconds=status.uptime_seconds)}, jaxllm {status.version}",
        "model": status.model,
    }
    if not status.HasField("load"):
        return rows
    runtime, load = status.runtime, status.load
    quantized = f", {runtime.quantize} weights" if runtime.quantize else ""
    cache = f", {runtime.kv_dtype} KV cache" if runtime.kv_dtype else ""
    part = runtime.stop_layer - runtime.first_layer < runtime.model_layers
    return rows | {
        "mesh": f"{runtime.mesh} on {runtime.platform}, {runtime.kernels} kernels{quantized}{cache}",
        **({"layers": f"{runtime.first_layer}:{runtime.stop_layer} of {runtime.model_layers}"} if part else {}),
        "context": f"{runtime.max_context:,} tokens",
        "requests": f"{load.running} running of at most {runtime.max_running}, {load.waiting} waiting",
        "KV cache": f"{load.kv_tokens_used:,} of {load.kv_tokens:,} tokens in use, {load.kv_tokens_cached:,} cached",
        "prefix hits": f"{load.cached_tokens:,} of {load.prompt_tokens:,} prompt tokens",
        "steps": f"{load.steps:,}, with {load.preemptions:,} preemptions",
    }


def _describe_replica(replica: pb.Replica) -> str:
    facts = [replica.state]
    if replica.workers:
        facts.append(f"{replica.mesh} on {' and '.join(map(repr, replica.workers))}")
    if replica.state == "serving":
        facts.append(f"{replica.load.running} running, {replica.load.waiting} waiting")
    if replica.rehearsed:
        facts.append("rehearsed")
    if replica.recoveries:
        facts.append(f"recoveries: {replica.recoveries}, the last in {replica.last_pause_seconds:.1f} s")
    return ", ".join(facts)


def _describe(worker: pb.Worker) -> str:
    facts = [worker.state, f"{worker.devices} devices", f"{worker.memory_bytes / 2**30:.1f} GiB"]
    if worker.layer_count:
        facts.append(f"layers {worker.first_layer} to {worker.first_layer + worker.layer_count - 1}")
    elif worker.state == "online":
        facts.append("spare")
    if worker.step_seconds:
        facts.append(f"{worker.step_seconds * 1000:.1f} ms a step")
    return f"{worker.name!r}: {', '.join(facts)}"
