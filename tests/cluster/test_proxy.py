"""Hosts reach each other directly, whatever proxy the environment names."""

import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm.cluster.launch import free_port
from jaxllm.cluster.proxy import direct_to
from tests.cluster.processes import JAXLLM, environment

JOIN_AND_DOWNLOAD = """
import sys, jaxllm
from jaxllm.cluster.join import ClusterOptions, join
from jaxllm.weights.locate import open_folder

print(join(ClusterOptions(sys.argv[1], 2, int(sys.argv[2]), join_timeout=60)).num_processes)
try:
    open_folder("org/model")
except jaxllm.JaxllmError:
    print("refused")
"""
SCRIPT = """
import os, jax
jax.distributed.initialize(None, 1, 0, cluster_detection_method="deactivate", initialization_timeout=60)
print("joined")
"""


class Refusing(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline().decode())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run(command, **changes):
    ours = {k: v for k, v in environment().items() if not k.lower().endswith("_proxy") and not k.startswith("HF_")}
    done = subprocess.run(command, env=ours | changes, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_a_join_takes_no_proxy_and_a_download_does(proxy, tmp_path):
    coordinator, hub = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"

    def host(process, variables):
        own = dict.fromkeys(variables, proxy.url) | {"HF_ENDPOINT": f"{hub}/{process}", "HF_HOME": str(tmp_path)}
        return run([sys.executable, "-c", JOIN_AND_DOWNLOAD, coordinator, process], **own)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(host, "01", [["http_proxy"], ["grpc_proxy", "https_proxy", "all_proxy"]]):
            assert done.stdout.split() == ["2", "refused"] and "proxy" not in done.stderr
    assert {line.split()[1][: len(hub) + 2] for line in proxy.asked} == {f"{hub}/0", f"{hub}/1"}


def test_a_launched_script_joins_directly(proxy):
    done = run([*JAXLLM, "launch", "-n", "1", "--", sys.executable, "-c", SCRIPT], https_proxy=proxy.url)
    assert (done.stdout, proxy.asked) == ("[0] joined\n", [])


def test_a_launched_script_keeps_its_own_exemptions():
    assert direct_to("127.0.0.1", {"http_proxy": "a", "no_proxy": ".corp"}) == {"no_grpc_proxy": ".corp,127.0.0.1"}
    assert direct_to("127.0.0.1", {"no_proxy": ".corp"}) == {}
