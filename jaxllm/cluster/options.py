"""The options of a leader and of its workers."""

import os
from dataclasses import dataclass
from typing import Any

from jaxllm.base.declare import boolean, check_fields, integer, option, real, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.sizes import parse_size
from jaxllm.cluster.join import split_address
from jaxllm.models.importing import Imports

_TOKEN_HELP = "A secret that the leader and its workers share. By default, $JAXLLM_CLUSTER_TOKEN."


def _word(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 253 or not value.isprintable():
        raise refuse(name, "1 to 253 printable characters", value)
    return value


def _token(name: str, value: Any) -> str:
    """The value is a secret, so the message leaves it out."""
    if not isinstance(value, str) or not (token := value.strip()) or not token.isprintable():
        raise InvalidArgument(f"{name} must be printable characters, and at least one")
    return token


def _leaders(name: str, value: Any) -> tuple[tuple[str, int], ...]:
    addresses = value.split(",") if isinstance(value, str) else value
    return tuple(dict.fromkeys(split_address(name, address) for address in addresses))


def _size_or_nothing(name: str, value: Any) -> int:
    return 0 if str(value).strip() == "0" else parse_size(name, value)


def token_from_environment() -> dict[str, Any]:
    return {"cluster_token": token} if (token := os.environ.get("JAXLLM_CLUSTER_TOKEN")) else {}


@dataclass(frozen=True, kw_only=True)
class LeaderOptions:
    cluster_port: int | None = option(
        None, "Compute nothing here, and lead the workers that join this port.", integer(0, 65535), int
    )
    cluster_host: str = option("127.0.0.1", "The address of --cluster-port; 0.0.0.0 is every interface.", _word)
    cluster_token: str | None = option(None, _TOKEN_HELP, _token)
    min_workers: int = option(1, "Workers to wait for before the first start.", integer(1, 4096), int)
    rehearse: bool = option(True, "Prepare the meshes that would follow the loss of a worker.", boolean, bool)
    recovery_timeout: float = option(
        60.0, "Seconds that requests wait while the workers cannot hold the model.", real(0, 1e7), float
    )
    load_timeout: float = option(
        3600.0, "Seconds that a mesh may take to download, load and compile.", real(0.1, 1e6), float
    )
    step_timeout: float = option(300.0, "Seconds after which a step counts as hung.", real(0.1, 1e6), float)

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(Imports):
    join: Any = option(None, "HOST:PORT of the leader's --cluster-port, or several, with commas between.", _leaders)
    cluster_token: str | None = option(None, _TOKEN_HELP, _token)
    name: str | None = option(None, "Its name in status and metrics. By default, the host's.", _word)
    memory: int | None = option(None, "Memory to offer over all devices, such as 16GB. By default, all.", parse_size)
    threads: int | None = option(
        None, "Threads of the native kernels. By default, the cores that it may use.", integer(1, 1024), int
    )
    advertise_host: str | None = option(
        None, "Its address for other workers. By default, the one that the leader sees.", _word
    )
    heartbeat_interval: float = option(
        1.0, "Seconds between heartbeats. Five that are missed make it offline.", real(0.05, 600), float
    )
    grace_period: float = option(
        300.0, "Seconds that it serves on after SIGTERM, while a mesh forms without it.", real(0, 1e7), float
    )
    slice_cache: int | None = option(
        None,
        "Disk space for packed weights, or 0. By default, 4 times its memory, or half the free disk if less.",
        _size_or_nothing,
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.join:
            raise InvalidArgument("a worker needs --join HOST:PORT, with the leader's --cluster-port")
