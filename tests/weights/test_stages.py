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
from jaxllm.base.options import Options
from jaxllm.mesh.hosts import all_hosts
from jaxllm.runner.build import load_network
from jaxllm.runner.opening import open_model, open_tensors

mixed, *models, address, process = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(process), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("stage", "tensor"))
held = []
for model in models:
    opened = open_model(Options(model, stage_layers=(2, 2), kernels="xla"))
    _, params = load_network(opened.options, open_tensors(opened), mesh, all_hosts(mesh))
    held.append([np.asarray(array.addressable_data(0)) for array in jax.tree.leaves(params)])
np.testing.assert_equal(*held)

opened = open_model(Options(mixed, quantize="int8", kernels="xla"))
_, params = load_network(opened.options, open_tensors(opened), mesh, all_hosts(mesh))
print(jax.tree.map(lambda array: (array.shape, array.dtype), params))
"""


def test_two_stages_download_half_of_the_layers_each_and_agree_on_formats(tiny_llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    convert(open_source(tiny_llama), tmp_path / "converted")
    mixed = tiny.write_model(tmp_path / "mixed", tiny.OPT, dtype="float16", tokenizer=False)
    servers, hosts = [FileServer(), FileServer()], []
    try:
        for process, server in enumerate(servers):
            server.folders = {COMMIT: tiny_llama, "converted": tmp_path / "converted"}
            own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / str(process)), "JAX_NUM_CPU_DEVICES": "1"}
            command = [sys.executable, "-c", HOST, mixed, REPO, f"{server.url}/files/converted", address, str(process)]
            hosts.append(subprocess.Popen(command, env=environment | own, stdout=subprocess.PIPE, text=True))
        plans = [host.communicate(timeout=400)[0].splitlines()[-1] for host in hosts]
        assert [host.returncode for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
        for server in servers:
            server.stop()

    # Only the first stage holds the float16 positions, yet both must compile one program.
    assert plans[0] == plans[1] and "float16" in plans[0]

    tensors = load_file(tiny_llama / "model.safetensors")
    layers = sum(tensor.nbytes for name, tensor in tensors.items() if ".layers." in name)
    vocabulary = tiny.VOCAB * tiny.LLAMA["hidden_size"] * 4  # the embedding on one stage, the head on the other
    for server in servers:
        assert 0.5 <= (server.bytes_sent(".safetensors") - vocabulary) / layers < 0.51
        chunks = sum(count for file, count in server.sent if ".layers." in file and "/c." in file)
        assert 0.5 <= chunks / layers < 0.51
