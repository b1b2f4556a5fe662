"""What this process may use of its machine, within a container's or a job's limits."""

import contextlib
import ipaddress
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil


def physical_cores(root: Path = Path("/")) -> list[set[int]]:
    """The CPUs in this process's affinity, by core. Threads of one core share its vector units and way to memory."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[str | int, set[int]] = {}
    for cpu in sorted(cpus):
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or cpu, set()).add(cpu)
    return list(cores.values())


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in this process's affinity, or its CPU quota if that is less."""
    cores = physical_cores(root)
    limits = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return max(int(min(len(cores), min((quota / period for quota, period in limits), default=math.inf))), 1)


def host_memory(root: Path = Path("/")) -> int:
    """Free bytes."""
    limits, held = _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",)), psutil.Process().memory_info()
    return max(min([psutil.virtual_memory().available, *(limit - held.rss for (limit,) in limits)]), 0)


def cache_folder(name: str) -> Path | None:
    """One of jaxllm's own, which only this user may open. None without a home, or with a read-only one."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxllm" / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None


def processor(root: Path = Path("/")) -> str:
    """Tells apart the processors for which a compiler writes different code."""
    lines = _read(root / "proc/cpuinfo").partition("\n\n")[0].splitlines()
    facts = [line for line in lines if line.startswith(("flags", "Features", "model", "CPU part"))]
    return repr((platform.machine(), facts or platform.node()))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _limits(root: Path, controller: str, version_1: tuple[str, ...], version_2: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in those files, for each cgroup that holds this process and sets a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            words = [
                word for file in (version_1 if controllers else version_2) for word in _read(folder / file).split()
            ]
            if words and all(word.isdigit() for word in words):  # "max" and -1 are no limit
                yield list(map(int, words))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
