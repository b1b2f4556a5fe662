"""Real processes for tests of several hosts."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks import network
from jaxllm.cluster.launch import free_port

JAXLLM = [sys.executable, "-m", "jaxllm"]


def environment(**changes):
    """Ours, but each process makes the virtual devices that its mesh needs."""
    return {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"} | changes


def cluster_flags(count, host="127.0.0.1"):
    """The flags of each process."""
    coordinator = f"{host}:{free_port()}"
    return [["--coordinator", coordinator, "--num-processes", count, "--process-id", i] for i in range(count)]


def run_together(commands, timeout=400):
    """Each command's CompletedProcess. None outlives the call."""

    def run(command):
        words = list(map(str, command))
        return subprocess.run(
            words, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run, commands))


@contextmanager
def namespaces(count):
    """benchmarks.network.namespaces, or a skip."""
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(network.namespaces(count))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {error}")
        yield hosts


def as_stock_debian(hosts, folder):
    """For each host, what to put before a command so that it has no privileges, and its name resolves to 127.0.1.1.

    The hosts know each other as host0, host1 and so on. The user stays root, to read the tests' files.
    """
    prefixes = []
    for index, host in enumerate(hosts):
        others = "".join(f"{other.address} host{number}\n" for number, other in enumerate(hosts) if number != index)
        (file := folder / f"hosts{index}").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{index}\n{others}")
        setup = f'hostname host{index} && mount --bind {shlex.quote(str(file))} /etc/hosts && exec "$@"'
        powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
        prefixes.append([*host.enter, "unshare", "--mount", "--uts", "sh", "-c", setup, "sh", *powerless])
    refused = subprocess.run([*prefixes[0], "unshare", "--uts", "true"], capture_output=True, text=True)
    assert "unshare failed: Operation not permitted" in refused.stderr
    return prefixes
