"""The rows that are timed, in parts that each load one model. The most telling come first."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from jaxllm.cli.checks.parts import Task

MODELS, FORMATS = ("llama", "mixture", "bloom"), ("bfloat16", "int4", "int8")
PEER = "transformers"
ALONE = ("decode-1", "prefill", "long-decode", "long-prefill")  # two programs serve all four
TOGETHER = ("decode-16", "decode-64")
_SECONDS = 180  # for a row, which may have to load the model and compile a step


def speed_parts(scale: str, device: str, archive: Path) -> Iterator[list[Task]]:
    """`device` is torch's name for it."""
    first = [
        ("llama", "bfloat16", "auto", ALONE + TOGETHER),
        ("llama", "int4", "auto", ALONE),
        ("llama", "bfloat16", "xla", ALONE[:2]),
        ("llama", "bfloat16", PEER, ALONE[:2]),
        ("llama", "int4", "xla", ALONE[:2]),
    ]
    ours = [(model, format, "auto", works) for works in (ALONE, TOGETHER) for format in FORMATS for model in MODELS]
    others = [(*each, ALONE + TOGETHER) for each in product(MODELS, FORMATS, ("xla", PEER))]
    has_peer, planned = all(map(find_spec, ("torch", PEER))), set()
    for model, format, runs, works in [*first, *ours, *others]:
        if runs == PEER and not (has_peer and format == "bfloat16"):
            continue
        function, arguments = "benchmarks.gpu.speed:measure", {"format": format, "kernels": runs}
        if runs == PEER:
            function, arguments = "benchmarks.gpu.peer:measure", {"device": device}
        arguments |= {"scale": scale, "model": model}
        rows = {f"speed/{model}/{format}/{work}/{runs}": {"work": work} for work in works}
        if runs == "auto" and format != "int8":  # last, as the profiler may leave the process slower
            profiled = [work for work in ALONE[:2] if work in works]
            rows |= {f"profile/{model}/{format}/{work}": {"work": work, "archive": str(archive)} for work in profiled}
        yield [Task(name, function, arguments | own, _SECONDS) for name, own in rows.items() if name not in planned]
        planned |= rows.keys()
