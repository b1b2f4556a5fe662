"""The results file: a report as JSON, replaced whole as each row ends."""

import json
from collections.abc import Container
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.gpu.summary import summary
from jaxllm.cli.checks.parts import Row
from jaxllm.cli.checks.report import Report, make_report, scrubbed

NAME = "results.json"


def read(path: Path) -> Report:
    try:
        report = Report(**json.loads(path.read_text()))
        return replace(report, rows=[Row(**row) for row in report.rows])
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(f"cannot read results from {path} ({error}); name the {NAME} of a run") from None


class Results:
    """Goes on from what the folder holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.report = read(folder / NAME) if (folder / NAME).exists() else make_report([])

    def add(self, row: Row) -> None:
        row = scrubbed(row)
        self._save(list({each.name: each for each in (*self.report.rows, row)}.values()))
        rate = f"{rate:,.1f} tokens/s" if (rate := row.figures.get("tokens_per_second")) else ""
        said = rate or row.detail.partition("\n")[0][:200]
        print(f"{row.status:7} {row.seconds:4.0f} s  {row.name}  {said}".rstrip(), flush=True)

    def drop(self, names: Container[str]) -> None:
        self._save([row for row in self.report.rows if row.name not in names])

    def changes(self) -> list[str]:
        """The versions and variables that differ from those of the rows so far."""
        then, now = (each.versions | each.settings for each in (self.report, make_report([])))
        return [name for name in then | now if then.get(name) != now.get(name)]

    def _save(self, rows: list[Row]) -> None:
        self.report = replace(self.report, passed=all(row.status != "failed" for row in rows), rows=rows)
        for name, text in ((NAME, json.dumps(asdict(self.report), indent=1)), ("summary.md", summary(self.report))):
            (part := self.folder / f"{name}.part").write_text(text + "\n")
            part.replace(self.folder / name)
