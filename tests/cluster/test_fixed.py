"""`jaxllm serve --coordinator` on real processes."""

import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import jaxllm
from benchmarks.cluster import until, workload
from benchmarks.server import Server
from tests.api.script import PATTERN
from tests.cluster.processes import JAXLLM, cluster_flags, environment, run_together
from tests.serve.servers import load
from tests.tiny import random_ids

FLAGS = ("--dtype=float32", "--max-step-tokens=4", "--kv-cache-tokens=1024", "--threads=1")
IMPATIENT = "from jaxllm.cluster import fixed; from jaxllm.cli.main import main; fixed.HEARTBEAT_SECONDS = 0.6; main()"


@contextmanager
def served(model, mesh, count, other=JAXLLM, links="auto", more=()):
    """The hosts are unlike: the first has other threads and instructions than the rest. Yields while they load."""
    first, *rest = ([*flags, f"--links={links}", *more] for flags in cluster_flags(count))
    with ExitStack() as stack:
        others = []
        for flags in rest:
            words = map(str, [*other, "serve", model, *FLAGS, "--mesh", mesh, *flags])
            others.append(subprocess.Popen(list(words), stderr=subprocess.PIPE, text=True, env=environment()))
            stack.enter_context(others[-1])
            stack.callback(others[-1].kill)
        env = environment(JAXLLM_CPU_PATH="portable", JAX_LOG_COMPILES="1" if more else "0")
        server = stack.enter_context(Server(model, *FLAGS, "--threads=4", "--mesh", mesh, *first, env=env))
        yield server, others


def client_of(server):
    return jaxllm.Client(server.ready().address, timeout=300)


@pytest.mark.parametrize("links", ["native", "xla"])
def test_every_kind_of_step_crosses_hosts_and_sigterm_to_all_drains(tiny_llama, llm, links):
    drafts = [f"--draft-model={tiny_llama}"] * (links == "native")
    with served(tiny_llama, "2x2", 2, links=links, more=drafts) as (server, (other,)), client_of(server) as client:
        if drafts:
            done = client.generate([5, 6], max_tokens=20, seed=1, ignore_eos=True)
            assert (
                done.usage.accepted_tokens
                and done.text == llm.generate([5, 6], max_tokens=20, seed=1, ignore_eos=True).text
            )
            server.wait_for("method=Generate")
            assert ["Compiling jit" in part for part in "".join(server.log).split("ready: ")] == [True, False]
        prompts = [random_ids(length, length) for length in (3, 9, 20)]
        options = {"max_tokens": 12, "seed": 1, "repetition_penalty": 1.3}
        got, wanted = (model.generate(prompts, **options) for model in (client, llm))
        assert [one.token_ids for one in got] == [one.token_ids for one in wanted]
        mixed = [jaxllm.Sampling(max_tokens=12, seed=1, regex=regex) for regex in (PATTERN, None, PATTERN)]
        got, wanted = (model.generate(prompts, sampling=mixed) for model in (client, llm))
        assert [one.token_ids for one in got] == [one.token_ids for one in wanted]
        assert re.fullmatch(PATTERN, got[0].text)
        x = llm.embed(prompts[1])
        for call in (lambda m: m.logits(prompts[1]), lambda m: m.forward(x, range(1, 4)), lambda m: m.backward(x, x)):
            np.testing.assert_allclose(call(client), call(llm), rtol=1e-3, atol=1e-3)

        ((prompt, options),) = workload(1, 200)
        stream = client.stream(prompt, **options)
        tokens = next(stream).token_ids
        other.terminate()
        server.wait_for("draining")
        server.process.terminate()  # which is that process's first signal, and so is not urgent
        tokens += [token for chunk in stream for token in chunk.token_ids]
        assert tokens == llm.generate(prompt, **options).token_ids
        assert (server.wait(), other.wait(60)) == (0, 0)


def test_a_killed_process_ends_the_others_and_fails_the_clients(tiny_llama):
    with served(tiny_llama, "3x1", 3) as (server, (survivor, victim)), client_of(server) as client:
        victim.send_signal(signal.SIGSTOP)  # so that the request is surely under way
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.generate, [5, 6])
            until(lambda: load(server).running)
            victim.kill()
            with pytest.raises(jaxllm.Unavailable, match="process 2 was lost"):
                reply.result()
        assert (server.wait(), survivor.wait(60)) == (1, 1)
        assert "process 2 was lost" in server.log[-1] and "process 2 was lost" in survivor.stderr.read()


def test_a_frozen_process_0_is_noticed(tiny_llama):
    with served(tiny_llama, "1x2", 2, [sys.executable, "-c", IMPATIENT]) as (server, (other,)):
        server.process.send_signal(signal.SIGSTOP)
        assert other.wait(60) == 1
        assert "process 0 was lost (it sent no heartbeat for 3 s)" in other.stderr.read()


@pytest.mark.slow
def test_a_frozen_member_is_noticed(tiny_llama):
    with served(tiny_llama, "1x2", 2, [sys.executable, "-c", IMPATIENT]) as (server, (other,)):
        other.send_signal(signal.SIGSTOP)
        assert server.wait() == 1
        assert "process 1 was lost (it sent no heartbeat for 3 s)" in server.log[-1]


@pytest.mark.slow
def test_ctrl_c_on_a_member_stops_a_server_that_is_loading(tiny_llama):
    with served(tiny_llama, "1x2", 2) as (server, (other,)):
        until(lambda: catches_sigterm(other))
        other.send_signal(signal.SIGINT)
        assert (server.wait(), other.wait(60)) == (130, 130)


def catches_sigterm(process):
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize(
    ("model", "own", "message"),
    [
        (None, ["--quantize=int8"], "disagree on quantize: process 0 has None, but process 1 has int8"),
        ("./nowhere", [], "process 1 failed: .*nowhere"),
    ],
    ids=["option", "path"],
)
def test_a_mistake_on_one_host_is_named_on_every_host(tiny_llama, model, own, message):
    first, second = ([*JAXLLM, "serve", "--port=0", "--no-http", *flags] for flags in cluster_flags(2))
    for process in run_together([[*first, tiny_llama], [*second, model or tiny_llama, *own]]):
        assert process.returncode == 2 and re.search(message, process.stderr) and "Traceback" not in process.stderr


def test_a_port_in_use_is_named_on_every_host(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ended = run_together([[*JAXLLM, "serve", tiny_llama, "--port", port, *flags] for flags in cluster_flags(2)])
    for process in ended:
        assert process.returncode == 1 and f"port {port}: Address already in use" in process.stderr
