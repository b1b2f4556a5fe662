"""The results of checks, as data and as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxllm.base.sizes import format_size
from jaxllm.cli.checks import machine
from jaxllm.cli.checks.parts import Row
from jaxllm.cli.checks.privacy import scrub, scrub_setting


@dataclass(frozen=True)
class Report:
    passed: bool
    versions: dict[str, str]
    settings: dict[str, str]
    rows: list[Row]

    def figures(self, name: str) -> dict[str, Any]:
        return next((row.figures for row in self.rows if row.name == name), {})


def make_report(rows: Iterable[Row]) -> Report:
    """Of this machine, with nothing private in it."""
    rows = list(map(scrubbed, rows))
    settings = {name: scrub_setting(name, value) for name, value in machine.settings().items()}
    return Report(all(row.status != "failed" for row in rows), machine.versions(), settings, rows)


def scrubbed(row: Row) -> Row:
    return replace(row, detail=scrub(row.detail), warnings=list(map(scrub, row.warnings)))


def markdown(report: Report, more: Iterable[str] = ()) -> str:
    """`more` are lines to follow the checks."""
    failed = [row for row in report.rows if row.status == "failed"]
    warnings = dict.fromkeys(" ".join(text.split()) for row in report.rows for text in row.warnings)
    ran = sum(row.status != "skipped" for row in report.rows)
    outcome = f"{len(failed)} of {ran} failed" if failed else f"all {ran} passed" + ", with warnings" * bool(warnings)
    lines = [f"## jaxllm check: {outcome}", *table("Machine", ("", ""), _machine(report))]
    lines += table("Kernels against their twins", ("Kernel", "Result", "Error"), _checks(report, "kernel/", "error"))
    header = "Model", "Result", "Kernels", "Prefill error", "Decode error"
    models = _checks(report, "model/", "kernels", "prefill", "decode")
    lines += [*table("Tiny models against the CPU's float32 logits", header, models), *more]
    lines += ["", "### Kernels that gave way, and other warnings", ""]
    lines += ["```", *warnings, "```"] if warnings else ["None."]
    for row in failed:
        lines += ["", f"### Failed: {row.name}", "", "```", row.detail, "```"]
    return "\n".join(lines)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Its columns line up, for a terminal. With no rows there is no table."""
    cells = [[cell.replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [min(max(3, *map(len, column)), 48) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
    return ["", f"### {title}", "", *lines] if lines[2:] else []


def _machine(report: Report) -> Iterator[tuple[str, str]]:
    if devices := report.figures("devices"):
        yield "Devices", "{count} x {kind}, with {0} for JAX".format(format_size(devices["memory"]), **devices)
        for name in ("compute_capability", "runtime", "cores", "kernels", "instructions"):
            if devices[name]:
                yield name.replace("_", " ").capitalize(), str(devices[name])
    if ceilings := report.figures("ceilings"):
        yield "Measured bandwidth", f"{format_size(ceilings['bytes_per_second'])}/s"
        yield "Measured matmul rate", f"{ceilings['operations_per_second'] / 1e12:.3g} TFLOP/s"
    yield from report.versions.items()
    yield from ((name, f"`{value}`") for name, value in report.settings.items())


def _checks(report: Report, prefix: str, *figures: str) -> Iterator[list[str]]:
    for row in sorted(report.rows, key=lambda row: row.name):
        if row.name.startswith(prefix):
            values = [row.figures.get(name, "") for name in figures]
            status = row.status.upper() if row.status == "failed" else row.status
            yield [row.name.removeprefix(prefix), status, *(v if isinstance(v, str) else f"{v:.1e}" for v in values)]
