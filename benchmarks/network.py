"""Hosts on one machine: each is a network namespace with an address of its own. Needs root and iproute2."""

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    name: str  # of its namespace, in which its link is eth0
    address: str

    @property
    def enter(self) -> list[str]:
        """Put this before a command to run it on the host."""
        return ["ip", "netns", "exec", self.name] if self.name else []


HERE = Host("", "127.0.0.1")


@contextmanager
def namespaces(count: int, delay_ms: float = 0) -> Iterator[list[Host]]:
    """Hosts on one switch, which reach nothing but each other. The first one's link has the delay, each way."""
    switch = f"jaxllm-{os.getpid()}-{secrets.token_hex(2)}"
    hosts = [Host(f"{switch}-{index}", f"10.77.0.{index + 1}") for index in range(count)]
    with ExitStack() as stack:
        for name in (switch, *(host.name for host in hosts)):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add switch up type bridge")
        for index, host in enumerate(hosts):
            _ip(f"-n {switch} link add port{index} up master switch type veth peer name eth0 netns {host.name}")
            _ip(f"-n {host.name} address add {host.address}/24 dev eth0")
            _ip(f"-n {host.name} link set eth0 up")
            _ip(f"-n {host.name} link set lo up")
        if delay_ms:
            _delay(switch, hosts[0], delay_ms, stack)
        yield hosts


def _delay(switch: str, host: Host, delay_ms: float, stack: ExitStack) -> None:
    """With netem, or where the kernel has none, through Debian's vde-switch and vde-wirefilter."""
    try:
        for name, link in ((switch, "port0"), (host.name, "eth0")):
            _ip(f"netns exec {name} tc qdisc add dev {link} root netem delay {delay_ms}ms")
        return
    except subprocess.CalledProcessError:
        pass
    _ip(f"-n {switch} link add near up type bridge")
    _ip(f"-n {switch} link set port0 master near")
    for tap, bridge in (("tap0", "near"), ("tap1", "switch")):
        _ip(f"-n {switch} tuntap add {tap} mode tap")
        _ip(f"-n {switch} link set {tap} up master {bridge}")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    hub = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
    for command in (f"vde_switch --hub --tap tap0 --sock {hub}", f"wirefilter -v {hub}:tap://tap1 -d {delay_ms:g}"):
        words = ["ip", "netns", "exec", switch, *command.split()]
        process = stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, **quiet))
        stack.callback(process.kill)
        time.sleep(1)
        if process.poll() is not None:
            raise subprocess.CalledProcessError(process.returncode, words)


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)
