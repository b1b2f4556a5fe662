"""A script whose peer dies, freezes or is cut off in the middle of a call. The other two must both name it."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from jaxllm.cluster.launch import free_port
from tests.cluster.processes import environment, namespaces

SCRIPT = """
import os, sys, jax, jaxllm
model, mesh, coordinator, index = sys.argv[1:]
jax.distributed.initialize(coordinator, 3, int(index), cluster_detection_method="deactivate")
llm = jaxllm.LLM(model, mesh=mesh, max_step_tokens=1, max_context=2**15, kv_cache_tokens=2**15)
collect = llm._runner.collect

def first_collect():
    llm._runner.collect, result = collect, collect()
    print("running", flush=True)
    return result

llm._runner.collect = first_collect
for _ in range(2):
    try:
        llm.generate([5], max_tokens=30_000, ignore_eos=True)
    except jaxllm.Unavailable as error:
        print(error, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("fault", "mesh", "reason"),
    [
        ("dies", "3x1", "it ended"),
        pytest.param("freezes", "1x3", "it sent no heartbeat", marks=pytest.mark.slow),
        ("is cut off", "1x3", "it sent no heartbeat"),
    ],
)
def test_the_call_ends_and_names_it(tiny_bloom, fault, mesh, reason):
    with ExitStack() as stack:
        hosts = stack.enter_context(namespaces(3)) if fault == "is cut off" else None
        coordinator = f"{hosts[0].address if hosts else '127.0.0.1'}:{free_port()}"
        processes = []
        for index in range(3):
            words = [
                *(hosts[index].enter if hosts else ()),
                sys.executable,
                "-c",
                SCRIPT,
                tiny_bloom,
                mesh,
                coordinator,
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([*words, str(index)], env=environment(JAXLLM_PEER_TIMEOUT="5"), **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.stdout.readline() for process in processes] == ["running\n"] * 3
        if hosts:
            subprocess.run([*hosts[1].enter, "ip", "link", "set", "eth0", "down"], check=True)
        else:
            processes[1].send_signal(signal.SIGKILL if fault == "dies" else signal.SIGSTOP)
        for process in processes[::2]:
            for _ in range(2):
                assert process.stdout.readline().startswith(f"process 1 was lost: {reason}")
