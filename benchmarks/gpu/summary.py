"""The table of speeds, under the report that `jaxllm bench --check` gives."""

from collections.abc import Iterator
from itertools import product

from benchmarks.gpu.plan import ALONE, FORMATS, MODELS, PEER, TOGETHER
from jaxllm.cli.checks.parts import Row
from jaxllm.cli.checks.report import Report, markdown, table

TARGETS = {("bfloat16", "decode-1"): 0.8, ("int4", "decode-1"): 0.65} | {(each, "prefill"): 0.6 for each in FORMATS}
_CEILINGS = {"bytes_per_second": "bandwidth", "operations_per_second": "matmul rate"}


def summary(report: Report) -> str:
    """The speeds come last, where the end of a log shows them."""
    skipped = [(row.name, row.detail) for row in report.rows if row.status == "skipped"]
    longest = [
        (row.name.removeprefix("profile/"), ", ".join(f"{name:.40} {ms:.1f}" for name, ms in [*times.items()][:4]))
        for row in report.rows
        if (times := row.figures.get("longest"))
    ]
    header = "Model", "Weights", "Work", "Tokens/s", "Share", "Target", "XLA twin", PEER
    planned, done = report.figures("devices").get("rows", 0), sum("/" in row.name for row in report.rows)
    return "\n".join(
        [
            *[f"**Only {done} of {planned} rows have run.**\n"] * (done < planned),
            markdown(report),
            *table("Skipped", ("Row", "Reason"), skipped),
            *table("The longest operations of each profile", ("Profile", "Milliseconds"), longest),
            *table("Speed, in tokens a second and as a share of what was measured", header, _speeds(report)),
        ]
    )


def _speeds(report: Report) -> Iterator[list[str]]:
    rows, ceilings = {row.name: row for row in report.rows}, report.figures("ceilings")
    targets = {} if report.figures("devices").get("small") else TARGETS

    def share(row: Row | None) -> tuple[float, str] | None:
        known = [name for name in _CEILINGS if row and name in row.figures and name in ceilings]
        return (row.figures[known[0]] / ceilings[known[0]], _CEILINGS[known[0]]) if known else None

    for model, format, work in product(MODELS, FORMATS, (ALONE[0], *TOGETHER, *ALONE[1:])):
        ours, twin, peer = (rows.get(f"speed/{model}/{format}/{work}/{runs}") for runs in ("auto", "xla", PEER))
        if ours or twin or peer:
            reached, target = share(ours), targets.get((format, work))
            yield [
                *(model, format, work, _rate(ours)),
                "{:.0%} of {}".format(*reached) if reached else "",
                f"{target:.0%}: {'met' if reached[0] >= target else 'missed'}" if reached and target else "",
                _rate(twin) + (f" ({share(twin)[0]:.0%})" if share(twin) else ""),
                _rate(peer),
            ]


def _rate(row: Row | None) -> str:
    if row and row.status == "ok":
        return f"{row.figures['tokens_per_second']:,.1f}" + ", see warnings" * bool(row.warnings)
    return row.status if row else ""
