import os
from types import SimpleNamespace

import psutil
import pytest

from jaxllm.base.host import host_memory, usable_cores


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu // 2}" for cpu in range(8)}, 4),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(machine(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 9000),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 9000),
        ({"proc/self/cgroup": "0::/slurm/job/step", "sys/fs/cgroup/slurm/job/memory.max": "4000"}, 3900),
        ({"proc/self/cgroup": "5:memory:/docker/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": "50"}, 0),
    ],
)
def test_memory_follows_the_limits_of_a_container_or_a_job(tmp_path, monkeypatch, files, free):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=100))
    assert host_memory(machine(tmp_path, files)) == free
