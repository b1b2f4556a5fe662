"""JAX profiles, all in one archive."""

import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

MAX_BYTES = 15 << 20  # of the archive
_ENDINGS = "xplane.pb", "trace.json.gz"  # for XProf, and for Perfetto


def record(run: Callable[[], object], archive: Path, name: str) -> dict[str, Any]:
    """Adds a profile of `run` under `name`, and returns the card's longest operations with their milliseconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False  # each would take most of the room
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        found = {end: path.read_bytes() for end in _ENDINGS for path in Path(folder).rglob(f"*.{end}")}
    files = {f"plugins/profile/{name}/card.{end}": data for end, data in found.items()}
    longest = _longest(found["xplane.pb"])
    if archive.exists():
        with zipfile.ZipFile(archive) as old:
            files = {member: old.read(member) for member in old.namelist()} | files
    with zipfile.ZipFile(part := archive.with_suffix(".part"), "w", zipfile.ZIP_DEFLATED) as new:
        for member, data in files.items():
            new.writestr(member, data)
    if part.stat().st_size > MAX_BYTES:
        part.unlink()
        return {"status": "skipped", "detail": f"{archive.name} has no room for it", "longest": longest}
    part.replace(archive)
    return {"longest": longest}


def _longest(profile: bytes) -> dict[str, float]:
    planes, times = list(jax.profiler.ProfileData.from_serialized_xspace(profile).planes), Counter()
    for plane in [plane for plane in planes if plane.name.startswith("/device:")] or planes:
        lines = list(plane.lines)
        for line in [line for line in lines if line.name.startswith("Stream")] or lines:  # the others repeat these
            for event in line.events:
                times[event.name[:80]] += event.duration_ns / 1e6
    return dict(times.most_common(8))
