import re

from benchmarks import load
from tests.tiny import random_ids


def test_a_short_load(server):
    report = load.run(server, requests=600, clients=24)
    assert load.problems(report) == []
    assert load.Grpc.kinds.keys() <= report["outcomes"].keys()
    assert "Traceback" not in "".join(server.log)


def test_nothing_but_backward_compiles_once_the_server_is_ready(server, client):
    for count in (1, 2, 5, 16, 20):
        client.generate([random_ids(1 + 3 * n, seed=n) for n in range(count)], max_tokens=3, top_k=5, top_p=0.9)
    client.generate(random_ids(100), max_tokens=3, logprobs=20, echo=True, min_p=0.1)
    client.generate([5], max_tokens=40, repetition_penalty=1.2, frequency_penalty=1, logit_bias={7: 2}, ignore_eos=True)
    client.score(random_ids(128))
    client.generate([5] * 127)
    server.wait_for("method=Generate .* prompt_tokens=127 ")
    loading, serving = "".join(server.log).split("ready: ")
    assert "Compiling jit" in loading
    assert set(re.findall(r"Compiling (\S+)", serving)) <= {"jit(backward)"}  # which compiles beside the engine
