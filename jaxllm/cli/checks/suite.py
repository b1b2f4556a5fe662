"""What is checked, and in which processes."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from jaxllm.base.host import host_memory
from jaxllm.cli.checks.machine import nvidia_smi
from jaxllm.cli.checks.parts import Row, Task, run_parts
from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.native import library

Devices = dict[str, Any]  # the figures of the row "devices"

CEILINGS = Task("ceilings", "jaxllm.cli.checks.ceilings:ceilings")
_PROCESS_BYTES = 3 << 30  # allowed for each that runs at once, on the host and on the card


def devices_task(kernels: str) -> Task:
    return Task("devices", "jaxllm.cli.checks.machine:devices", {"kernels": kernels})


def check(kernels: str, record: Callable[[Row], None]) -> None:
    """The short form, which `jaxllm bench --check` runs."""
    rows: list[Row] = []
    run_parts([[devices_task(kernels), CEILINGS]], rows.append)
    for row in rows:
        record(row)
    if rows[0].status == "ok":
        devices = rows[0].figures
        run_shared([*model_tasks(devices, kernels), *kernel_tasks(devices)], devices, record)


def run_shared(tasks: list[Task], devices: Devices, record: Callable[[Row], None], **limits: Any) -> None:
    """Checks spend their time compiling, so several processes share the card, unless it admits only one."""
    exclusive = devices["platform"] == "tpu" or set(nvidia_smi("compute_mode")) - {"Default"}
    room = min(devices["memory"], host_memory()) // _PROCESS_BYTES
    at_once = 1 if exclusive else max(min(devices["cores"], room, 8), 1)
    across = [task for task in tasks if "mesh" in task.arguments]  # collectives of two processes might block each other
    single = [task for task in tasks if task not in across]
    run_parts([single[first::at_once] for first in range(at_once)], record, at_once, **limits)
    run_parts([across], record, **limits)


def kernel_tasks(devices: Devices, thorough: bool = False) -> Iterator[Task]:
    if devices["kernels"] == "native":
        for path in library.runnable_paths():
            yield Task(f"kernel/native/{path}", "jaxllm.cli.checks.kernels:native", {"path": path})
    elif devices["kernels"] == "pallas":
        for name, kind, fields in _fused_cases(thorough):
            name = f"kernel/{name}/{fields['dtype']}-{fields['tokens']}"
            yield Task(name, "jaxllm.cli.checks.kernels:fused", {"kind": kind, **fields}, 90)


def model_tasks(devices: Devices, kernels: str, thorough: bool = False) -> Iterator[Task]:
    families, count = ("llama", "bloom", "mixture"), devices["count"]
    cases: dict[str, dict[str, Any]] = {f"{model}/bfloat16": {} for model in families}
    quantized = product(families, ("int8", "int4")) if thorough else [("llama", "int4"), ("mixture", "int8")]
    cases |= {f"{model}/{format}": {"quantize": format} for model, format in quantized}
    cases["llama/long-prompt"] = {"prompt_tokens": 1500}
    if thorough:
        cases |= {"llama/float32": {"dtype": "float32"}, "llama/int8-cache": {"kv_dtype": "int8"}}
        cases |= {f"{model}/long-prompt": {"prompt_tokens": 1500} for model in families}
    if count > 1:
        across = {"llama": f"1x{count}", "mixture": f"1x{count}", "bloom": f"2x{count // 2}"}
        cases |= {f"{model}/mesh-{mesh}": {"mesh": mesh} for model, mesh in across.items()}
    for name, options in cases.items():
        arguments = {"model": name.partition("/")[0], "kernels": kernels, **options}
        yield Task(f"model/{name}", "jaxllm.cli.checks.models:compare", arguments)


def _fused_cases(thorough: bool) -> Iterator[tuple[str, str, dict[str, Any]]]:
    sizes = (8, 16, 64) if thorough else (8,)  # each takes another tile
    products = [(format, "bfloat16", tokens) for format in FORMATS if format != "float32" for tokens in sizes]
    for format, dtype, tokens in [*products, ("float32", "float32", 16)]:
        fields = {"format": format, "dtype": dtype, "tokens": tokens}
        yield f"linear/{format}", "LinearCase", fields
        if thorough or format in ("bfloat16", "int4", "mxfp4"):
            yield f"grouped/{format}", "GroupedCase", fields
    plain = {"heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16"}
    variants: dict[str, dict[str, Any]] = {
        "grouped-queries": {},
        "int8-cache": {"kv_format": "int8"},
        "cap-and-sinks": {"heads": 64, "head_dim": 64, "cap": 2.0, "sinks": True},
    }
    if thorough:
        variants |= {"plain-heads": {"kv_heads": 32}, "wide-heads": {"heads": 8, "kv_heads": 4, "head_dim": 256}}
    for (name, fields), tokens in product(variants.items(), (16, 64, 272) if thorough else (16, 272)):
        yield f"attention/{name}", "AttentionCase", plain | fields | {"tokens": tokens}
    yield "attention/grouped-queries", "AttentionCase", plain | {"dtype": "float32", "tokens": 16}
    yield "attention/cudnn", "AttentionCase", plain | {"tokens": 1024, "cudnn": True}
