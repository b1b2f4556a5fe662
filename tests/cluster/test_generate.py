"""`jaxllm generate --coordinator` on hosts in network namespaces."""

import re
import sys

import pytest

from tests.cluster.processes import JAXLLM, cluster_flags, namespaces, run_together

MAIN = "from jaxllm.cli.main import main; main()"


def test_hosts_with_addresses_of_their_own(tiny_llama, llm):
    command = [*JAXLLM, "generate", "Hello", "--model", tiny_llama, "--mesh", "1x2", "--dtype", "float32", "--stats"]
    command += ["--max-tokens", 6, "--seed", 1, "--ignore-eos", "--max-step-tokens", 4]
    with namespaces(2) as hosts:
        flags = cluster_flags(2, hosts[0].address)
        runs = run_together([[*host.enter, *command, *own] for host, own in zip(hosts, flags, strict=True)])
    assert [run.returncode for run in runs] == [0, 0], "".join(run.stderr for run in runs)
    assert [run.stdout for run in runs] == [
        llm.generate("Hello", max_tokens=6, seed=1, ignore_eos=True).text + "\n",
        "",
    ]
    rows = re.findall(r"^ +(\d+|average) +([\d.]+) +([\d.]+) +([\d.]+) +(\S+ k?B) +(\S+ k?B)", runs[0].stderr, re.M)
    assert [row[0] for row in rows] == [*"123456", "average"] and "*" not in runs[0].stderr
    for _, total, compute, transfer, _, _ in rows:
        assert float(transfer) > 0 and float(compute) + float(transfer) == pytest.approx(float(total), abs=0.02)
    assert rows[-1][4:] == ("3.48 kB",) * 2  # 4 bytes x (9 sums of 72, and 192 logits), and 10 headers of 12


def test_a_token_in_the_environment_encrypts_a_fixed_meshs_links(tiny_llama, llm, tmp_path):
    apart = f"from jaxllm.mesh import pipes; pipes.SHARED_FOLDER = {str(tmp_path / 'absent')!r}"
    command = ["env", "JAXLLM_MESH_TOKEN=secret", sys.executable, "-c", f"{apart}; {MAIN}"]
    command += ["generate", "Hello", "--model", tiny_llama, "--mesh", "1x2", "--dtype", "float32", "--stats"]
    command += ["--max-tokens", 6, "--seed", 1, "--ignore-eos", "--max-step-tokens", 4]
    runs = run_together([[*command, *own] for own in cluster_flags(2)])
    assert [run.returncode for run in runs] == [0, 0], "".join(run.stderr for run in runs)
    assert runs[0].stdout == llm.generate("Hello", max_tokens=6, seed=1, ignore_eos=True).text + "\n"
    assert re.search(r"average.* 3\.80? kB", runs[0].stderr)  # as above, and 20 tags of 16


@pytest.mark.parametrize("jax_cache", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_process_keeps_its_programs_unless_jax_has_a_cache(tiny_llama, llm, tmp_path, jax_cache):
    command = ["env", f"XDG_CACHE_HOME={tmp_path}", *[f"JAX_COMPILATION_CACHE_DIR={tmp_path}/jax"] * jax_cache]
    command += [*JAXLLM, "generate", "a", "--model", tiny_llama, "--mesh", "1x2", "--dtype", "float32"]
    command += ["--max-tokens", 6, "--seed", 1, "--ignore-eos", "--max-step-tokens", 1]

    def run():
        first, _ = run_together([[*command, *own] for own in cluster_flags(2)])
        assert first.stdout == llm.generate("a", max_tokens=6, seed=1, ignore_eos=True).text + "\n", first.stderr
        return {path: path.stat().st_ino for path in tmp_path.glob("jaxllm/programs/*")}

    kept = run()
    assert len(kept) == (0 if jax_cache else 4)  # each has one for its KV cache, and one for a step
    if kept:
        (damaged := min(kept)).write_bytes(damaged.read_bytes()[:1000])
        assert [path for path, inode in run().items() if kept[path] != inode] == [damaged]


@pytest.mark.slow
def test_a_kernel_that_fails_in_one_process_gives_way_in_all(tiny_llama, llm):
    command = [sys.executable, "-m", "tests.cluster.faulty_card", "generate", "a", "--model", tiny_llama]
    command += ["--mesh", "2x1", "--dtype", "float32", "--max-step-tokens", 1, "--max-tokens", 6, "--seed", 1]
    first, second = run_together([[*command, "--ignore-eos", *own] for own in cluster_flags(2)])
    assert first.stdout == llm.generate("a", max_tokens=6, seed=1, ignore_eos=True).text + "\n", first.stderr
    assert [run.stderr.count("A slower kernel is used") for run in (first, second)] == [0, 1]
