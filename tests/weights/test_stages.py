"""Two hosts, each with its own cache, load one model from a hub, and then its converted checkpoint from a URL."""

import os
import socket
import subprocess
import sys

from safetensors.numpy import load_file

from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from tests import tiny
from tests.weights.file_server import COMMIT, REPO, FileServer

HOST = """
import sys
import jax, numpy as np
from jaxllm.models.hf_config import read_config
from jaxllm.base.options import Options
from jaxllm.runner.build import load_network
from jaxllm.weights.locate import open_source

*models, address, process = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("stage", "tensor"))
held = []
for source in map(open_source, models):
    _, params = load_network(Options(stage_layers=(2, 2), kernels="xla"), source, read_config(source.file), mesh)
    held.append([np.asarray(array.addressable_data(0)) for array in jax.tree.leaves(params)])
np.testing.assert_equal(*held)
"""


def test_two_stages_download_half_of_the_layers_each(tiny_llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    convert(open_source(tiny_llama), tmp_path / "converted")
    servers, hosts = [FileServer(), FileServer()], []
    try:
        for process, server in enumerate(servers):
            server.folders = {COMMIT: tiny_llama, "converted": tmp_path / "converted"}
            own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / str(process)), "JAX_NUM_CPU_DEVICES": "1"}
            command = [sys.executable, "-c", HOST, REPO, f"{server.url}/files/converted", address, str(process)]
            hosts.append(subprocess.Popen(command, env=environment | own))
        assert [host.wait(400) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
        for server in servers:
            server.stop()

    tensors = load_file(tiny_llama / "model.safetensors")
    layers = sum(tensor.nbytes for name, tensor in tensors.items() if ".layers." in name)
    vocabulary = tiny.VOCAB * tiny.LLAMA["hidden_size"] * 4  # the embedding on one stage, the head on the other
    for server in servers:
        assert 0.5 <= (server.bytes_sent(".safetensors") - vocabulary) / layers < 0.51
        chunks = sum(count for file, count in server.sent if ".layers." in file and "/c." in file)
        assert 0.5 <= chunks / layers < 0.51
