"""Keeps the traffic between a mesh's hosts away from proxies, which downloads still take.

Our own channels and Gloo are plain sockets. But JAX reaches its coordinator by gRPC, which obeys `http_proxy` and
`https_proxy` even for a loopback address, and aborts the process when the proxy cannot get through. So these changes
are to variables that only gRPC reads.
"""

from collections.abc import Mapping

_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")  # gRPC takes the first that is set, and an empty one is none


def direct_to_all(environment: Mapping[str, str]) -> dict[str, str]:
    """The changes for a process of ours, which calls nothing but its peers by gRPC, and may not know their names."""
    return {"grpc_proxy": ""} if any(map(environment.get, _PROXIES)) else {}


def direct_to(host: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The changes for a user's program, which may have other gRPC servers to call."""
    if not any(map(environment.get, _PROXIES)):
        return {}
    exempt = environment.get("no_grpc_proxy", environment.get("no_proxy"))  # gRPC reads only one of them
    return {"no_grpc_proxy": f"{exempt},{host}" if exempt else host}
