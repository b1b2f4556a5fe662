"""jaxllm serve"""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import click

from jaxllm.api.rpc.options import key_from_environment
from jaxllm.base.adapter_options import DEFAULT_SLOTS
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.options import Options, Serving
from jaxllm.cli.config import config_flag
from jaxllm.cli.flags import flags, given, model_options
from jaxllm.cli.logs import LogOptions
from jaxllm.cli.main import report
from jaxllm.cluster.join import ClusterOptions, find_cluster, join
from jaxllm.cluster.options import LeaderOptions, token_from_environment
from jaxllm.serve.options import ServerOptions


@click.command("serve")
@click.argument("positional", metavar="[MODEL]", required=False)
@config_flag
@flags(Options)
@flags(ServerOptions)
@flags(ClusterOptions)
@flags(LeaderOptions)
@flags(LogOptions)
def command(positional: str | None, **values: Any) -> int:
    """Serve a model over gRPC and OpenAI-compatible HTTP."""
    LogOptions(**given(LogOptions, values)).apply()

    from jaxllm.runner.startup import start_engine
    from jaxllm.serve.adapters import check_not_the_model
    from jaxllm.serve.server import serve

    options = model_options(values, positional)
    server = ServerOptions(**key_from_environment() | given(ServerOptions, values))
    for name, _ in options.adapters or ():
        check_not_the_model(name, server.served_model_name or options.model)
    if server.allow_adapters_from:
        options = replace(options, max_adapters=options.max_adapters or DEFAULT_SLOTS)
    serving = Serving(server.max_queue, server.queue_timeout)
    fixed, leading = given(ClusterOptions, values), given(LeaderOptions, values)
    if leading:
        from jaxllm.cluster.elastic import ElasticPolicy

        if "cluster_port" not in leading:
            raise InvalidArgument(f"{_first_flag(leading)} is for a leader of workers; give --cluster-port too")
        if fixed:
            raise InvalidArgument(f"{_first_flag(fixed)} is for a fixed mesh, and --cluster-port for workers; give one")
        policy = ElasticPolicy(options, LeaderOptions(**token_from_environment() | leading), serving)
        return serve(policy.start, options.model, server, cluster=policy.status)
    if cluster := find_cluster(ClusterOptions(**fixed)):
        if options.replica_count > 1:
            raise InvalidArgument(
                f"--replicas is {options.replicas}, but the processes of a fixed mesh serve one; "
                "for replicas on several hosts, use --cluster-port and workers"
            )
        _serve_on_fixed_mesh(cluster, options, server, serving)
    if options.replica_count > 1:
        from jaxllm.cluster.local import LocalReplicas

        replicas = LocalReplicas(options, serving)
        return serve(replicas.start, options.model, server, cluster=replicas.status)
    return serve(partial(start_engine, options, serving), options.model, server)


def _serve_on_fixed_mesh(
    cluster: ClusterOptions, options: Options, server: ServerOptions, serving: Serving
) -> NoReturn:
    from jaxllm.cluster.fixed import FixedPolicy, run_member
    from jaxllm.serve.server import exit_now, serve

    policy, failure, status = None, None, 0
    try:
        if (joined := join(cluster, options.mesh)).process_id:
            exit_now(run_member(joined, options))
        policy = FixedPolicy(joined, options, serving)
        status = serve(policy.start, options.model, server, shutdown=policy.shutdown)
    except (JaxllmError, OSError) as error:
        failure = error
    if policy:
        policy.leader.dismiss(failure)  # JAX aborts a process that outlives process 0
    exit_now(report(failure) if failure else status)  # JAX's own exit would wait for processes that are gone


def _first_flag(values: dict[str, Any]) -> str:
    return "--" + next(iter(values)).replace("_", "-")
