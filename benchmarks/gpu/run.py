"""Check a card's kernels and whole models, then time large models with random weights. Needs no network.

`prepare --help` tells what to send to a machine that lacks jaxllm's dependencies.
"""

import argparse
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu import results
from benchmarks.gpu.plan import speed_parts
from benchmarks.gpu.summary import summary
from jaxllm.cli.checks import suite
from jaxllm.cli.checks.parts import Row, Task, run_parts
from jaxllm.cli.checks.privacy import scrub

_CHECKS_SHARE = 0.3  # of the time, after which no check begins until the speeds are done
_ANY_CARD = {"kernels": "pallas", "count": 1}


def main(arguments: list[str]) -> int:
    began, args = time.monotonic(), _parse(arguments)
    if args.summary:
        print(summary(report := results.read(args.summary)))
        return 0 if report.passed else 1
    if args.list:
        print(*(task.name for task in _picked(args, _everything(args, _ANY_CARD))), sep="\n")
        return 0
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # as the jaxllm commands have it
    deadline, kept = began + args.seconds, results.Results(args.out)
    devices = _start(args, kept, deadline)
    everything = _everything(args, devices)
    if unknown := [pattern for pattern in args.only if not any(_matches(task.name, pattern) for task in everything)]:
        raise SystemExit(f"--only has {unknown[0]!r}, which names no row on this machine; --list shows a card's")

    if args.again:  # at once, so that no old figure passes for a new one if time runs out
        kept.drop({task.name for task in _picked(args, everything)})

    def left(tasks: Iterable[Task]) -> list[Task]:
        done = {row.name for row in kept.report.rows}
        return [task for task in _picked(args, tasks) if task.name not in done]

    if not kept.report.figures("ceilings"):
        small = replace(suite.CEILINGS, arguments={"read_bytes": 1 << 24, "matrix": 256})
        run_parts([[small if args.small else suite.CEILINGS]], kept.add, deadline=deadline)
    parts = [left(part) for part in _speed_parts(args, devices)]
    last_start = time.monotonic() + _CHECKS_SHARE * args.seconds
    suite.run_shared(left(_checks(args, devices)), devices, kept.add, deadline=deadline, last_start=last_start)
    run_parts(parts, kept.add, deadline=deadline, variables={})
    suite.run_shared(left(_checks(args, devices)), devices, kept.add, deadline=deadline)
    print(f"\n{summary(kept.report)}\n")
    if missing := left(everything):
        more = "Run it without --again" if args.again else "Run it again"
        print(f"Time ran out with {len(missing)} rows left, from {missing[0].name}. {more} to go on.")
    print(f"The results are in {args.out}.")
    return 0 if kept.report.passed else 1


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-results"), help="the results' folder, which a later run goes on with")
    add("--seconds", type=float, default=540, help="stop after so long; by default %(default)s")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="rows to run, such as kernel or 'speed/*/int4'")
    add("--again", action="store_true", help="drop these rows' results, and run them anew")
    add("--list", action="store_true", help="only print the rows' names, in their order")
    add("--summary", type=Path, metavar="FILE", help=f"only print the tables of a {results.NAME}")
    add("--small", action="store_true", help="tiny models, which a CPU can run")
    args = parser.parse_args(arguments)
    if not args.seconds > 0:
        parser.error(f"--seconds must be above 0, got {args.seconds:g}")
    return args


def _start(args: argparse.Namespace, kept: results.Results, deadline: float) -> suite.Devices:
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"cannot write to {args.out} ({error.strerror}); name another folder in --out") from None
    found: list[Row] = []
    run_parts([[suite.devices_task("auto")]], found.append, deadline=deadline)
    if not found or found[0].status != "ok":
        raise SystemExit(f"JAX did not start: {scrub(found[0].detail) if found else 'raise --seconds'}")
    devices, before = found[0].figures | {"small": args.small}, kept.report.figures("devices")
    if devices["platform"] == "cpu" and not args.small:
        raise SystemExit("JAX sees no GPU; install jaxllm[cuda12], or pass --small")
    if before and any(before.get(name) != devices[name] for name in ("kind", "small")):
        size = "with" if before.get("small") else "without"
        raise SystemExit(f"{args.out} has results of a {before['kind']}, {size} --small; name another folder in --out")
    if changes := kept.changes():
        raise SystemExit(f"{args.out} has results with another {changes[0]}; name another folder in --out")
    kept.add(replace(found[0], figures=devices | {"rows": len(_everything(args, devices))}))
    return devices


def _checks(args: argparse.Namespace, devices: suite.Devices) -> list[Task]:
    """The short form's come first."""
    forms = (False,) if args.small else (False, True)
    tasks = [
        t for each in forms for t in (*suite.kernel_tasks(devices, each), *suite.model_tasks(devices, "auto", each))
    ]
    return list({task.name: task for task in tasks}.values())


def _speed_parts(args: argparse.Namespace, devices: suite.Devices) -> Iterable[list[Task]]:
    device = "cpu" if devices.get("platform") == "cpu" else "cuda"
    return speed_parts("small" if args.small else "large", device, args.out.absolute() / "profiles.zip")


def _everything(args: argparse.Namespace, devices: suite.Devices) -> list[Task]:
    return [*_checks(args, devices), *(task for part in _speed_parts(args, devices) for task in part)]


def _picked(args: argparse.Namespace, tasks: Iterable[Task]) -> list[Task]:
    return [task for task in tasks if any(_matches(task.name, pattern) for pattern in args.only)]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f"{name}/", f"{pattern.rstrip('/')}/*")
