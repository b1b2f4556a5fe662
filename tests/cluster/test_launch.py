import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from jaxllm.cluster.join import ClusterOptions, find_cluster
from tests.cluster.processes import JAXLLM

LAUNCH = [*JAXLLM, "launch", "-n", "2", "--"]
PYTHON = [*LAUNCH, sys.executable, "-c"]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **{"input": ""} | options)


def test_each_process_has_its_place_its_cores_and_the_input():
    code = "import json, os; print(json.dumps([dict(os.environ), sorted(os.sched_getaffinity(0)), input()]), end='')"
    lines = sorted(run([*PYTHON, code], input="Hello\n").stdout.splitlines())
    assert [line[:4] for line in lines] == ["[0] ", "[1] "]
    environments, cpus, inputs = zip(*(json.loads(line[4:]) for line in lines), strict=True)
    first, second = (find_cluster(ClusterOptions(), environment) for environment in environments)
    assert first.coordinator == second.coordinator and first.coordinator.startswith("127.0.0.1:")
    assert (first.num_processes, first.process_id, second.process_id, inputs) == (2, 0, 1, ("Hello", "Hello"))
    assert {*cpus[0], *cpus[1]} == os.sched_getaffinity(0)
    assert cpus[0] == cpus[1] if psutil.cpu_count(logical=False) == 1 else cpus[0] != cpus[1]


def test_one_failure_ends_the_rest():
    hasty = "from jaxllm.cluster import launch; from jaxllm.cli.main import main; launch.FAILURE_SECONDS = 0.2; main()"
    script = '[ "$OMPI_COMM_WORLD_RANK" = 1 ] && exit 7; sleep 600'
    assert run([sys.executable, "-c", hasty, "launch", "-n", "2", "--", "sh", "-c", script]).returncode == 7


def test_a_command_that_is_not_there():
    result = run([*LAUNCH, "./no-such-program"])
    assert result.returncode == 2 and "cannot run './no-such-program'" in result.stderr


@pytest.mark.parametrize(
    ("handler", "signals", "status"),
    [
        ("lambda *_: sys.exit(0)", [signal.SIGTERM], 0),
        ("signal.SIG_DFL", [signal.SIGINT], 130),
        ("signal.SIG_IGN", [signal.SIGINT, signal.SIGTERM], 137),
        ("signal.SIG_IGN", [signal.SIGKILL], -9),
    ],
)
def test_signals_leave_nothing_behind(handler, signals, status):
    code = f"import signal, sys, time\nfor n in (2, 15): signal.signal(n, {handler})\nprint('up'); time.sleep(600)"
    with subprocess.Popen([*PYTHON, code], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as launcher:
        assert {launcher.stdout.readline(), launcher.stdout.readline()} == {b"[0] up\n", b"[1] up\n"}
        children = psutil.Process(launcher.pid).children()
        for number in signals:
            launcher.send_signal(number)
        assert launcher.wait(120) == status
    assert len(children) == 2 and not psutil.wait_procs(children, 60)[1]
