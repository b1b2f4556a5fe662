"""Chooses the links for a mesh."""

import logging

from jax.sharding import Mesh

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.native import libcrypto, library
from jaxllm.mesh.gloo import GlooLinks
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.links import Links
from jaxllm.mesh.native_links import NativeLinks
from jaxllm.mesh.xla_links import XlaLinks

log = logging.getLogger(__name__)


def select_links(name: str, mesh: Mesh, hosts: Hosts, sync_dtype: str | None) -> Links:
    """Every process calls it. Within one process XLA's collectives are copies in memory, so `auto` keeps them."""
    private = hosts.count > 1 and hosts.peers.encrypted
    if (platform := mesh.devices.flat[0].platform) != "cpu":
        if name == "native":
            raise InvalidArgument(f"links='native' joins CPUs, but the devices are {platform}; use links='auto'")
        if private:
            log.warning("the cluster token does not encrypt the activations between %s devices", platform)
        return XlaLinks(mesh, sync_dtype, hosts)
    twin = GlooLinks(mesh, sync_dtype, hosts)
    if mesh.size == 1 or name == "xla" or (name == "auto" and hosts.count == 1):
        return twin
    facts = hosts.gather([_built(), not private or libcrypto.is_there()])
    lacking = [process for process, (built, _) in zip(hosts.processes, facts, strict=True) if not built]
    if lacking and name == "native":
        raise InvalidArgument(
            f"links='native' needs the native library, which process {lacking[0]} lacks; "
            "install jaxllm there with a C++ compiler, or use links='auto'"
        )
    if name == "native" or all(map(all, facts)):
        return NativeLinks.open(twin)
    if private:
        log.warning(
            "the cluster token does not encrypt the activations, since a process lacks %s; links='native' refuses that",
            "jaxllm's native library" if lacking else "OpenSSL's libcrypto",
        )
    return twin


def _built() -> bool:
    try:
        return bool(library.load())
    except library.NotBuilt:
        return False
