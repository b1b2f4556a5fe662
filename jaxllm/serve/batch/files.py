"""The two files of a batch: jobs to read, and results that survive a kill."""

import codecs
import fcntl
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.base.jsonfile import read_text
from jaxllm.base.request_json import parse_object

MAX_LINE_BYTES = 2**23
_RESULT_START = b'{"line": '
_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers end a line at these


def _escape(error: UnicodeError) -> tuple[str, int]:
    """Like "surrogateescape", which refuses UTF-16's bytes below 128. A line with a wrong byte then fails alone."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC80 | byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("jaxllm.escape", _escape)


@dataclass(frozen=True)
class Job:
    line: int
    request: Any  # the line's object, or its text if it holds none
    error: str | None = None


def read_jobs(path: Path) -> list[Job]:
    text = read_text(path, errors="jaxllm.escape")
    # str.splitlines would split at U+2028 too. Joined files have byte-order marks in the middle.
    lines = [line.removeprefix("\ufeff").strip(" \t\x1a") for line in re.split("[\r\n]", text)]
    jobs = [_job(number, line) for number, line in enumerate(lines, 1) if line]
    if jobs and jobs[0].error and (len(jobs) > 1 or jobs[0].request[0] == "[") and _is_one_document(text):
        raise InvalidArgument(f"{path} is one JSON document; put one job on each line, as `jq -c '.[]'` does to a list")
    return jobs


def _job(number: int, line: str) -> Job:
    data = line.encode(errors="surrogateescape")
    try:
        if len(data) > MAX_LINE_BYTES:
            raise InvalidArgument(f"the job has {len(data)} bytes, and the limit is {MAX_LINE_BYTES}; split it up")
        return Job(number, parse_object(data.decode(), "the job"))
    except UnicodeDecodeError as error:
        problem = f"the job is not UTF-8 text (byte {error.start + 1}); save the file as UTF-8"
    except InvalidArgument as error:
        problem = str(error)
    return Job(number, data.decode(errors="backslashreplace"), problem)


def _is_one_document(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)  # which builds nothing
        return True
    return False


class Results:
    """Appends one whole line for each job. A line that a kill cut short is dropped, and its job runs again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._done: list[tuple[int, str]] = []  # the line and request of each result
        self._failed: set[str] = set()  # those of the requests that failed
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
        try:
            if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                self._lock()
                self._resume()
        except BaseException:
            self.close()
            raise

    def unanswered(self, jobs: Sequence[Job]) -> list[Job]:
        """Results are matched to jobs by content, so lines may be added, fixed or moved between runs.

        A file may hold the same job several times, and each copy needs a result. A result goes first to the copy that
        is still on its line. Those left over go to the other copies, from the top.
        """
        keyed = [(job, _key(job.request)) for job in jobs]
        in_place = set(self._done) & {(job.line, key) for job, key in keyed}
        moved = Counter(key for _, key in self._done) - Counter(key for _, key in in_place)
        pending = []
        for job, key in keyed:
            if (job.line, key) not in in_place:
                moved[key] -= 1
                if moved[key] < 0:
                    pending.append(job)
        return pending

    def failed_earlier(self, jobs: Sequence[Job]) -> int:
        return sum(_key(job.request) in self._failed for job in jobs) if self._failed else 0

    def add(self, job: Job, fields: dict[str, Any]) -> None:
        name = job.request.get("id") if isinstance(job.request, dict) else None
        result = {"line": job.line, "id": name, **fields, "request": job.request}
        # Only a lone surrogate cannot be encoded, and its backslash form is its JSON escape.
        self._write(_dump(result, ensure_ascii=False).translate(_BREAKS).encode(errors="backslashreplace") + b"\n")

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise self._cannot_write(error) from None

    def _cannot_write(self, error: OSError) -> Exception:
        advice = "mend that, and run the command again to resume"
        return JaxllmError(f"cannot write {self._path}: {error.strerror}; {advice}")

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidArgument(f"another run is writing {self._path}; wait for it, or name another file") from None
        except OSError:
            pass  # a file system without locks

    def _resume(self) -> None:
        with self._path.open("rb") as file:
            line = b"\n"
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    result = json.loads(line)
                    self._done.append((int(result["line"]), _key(result["request"])))
                    if result.get("status") == "failed":
                        self._failed.add(self._done[-1][1])
                except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
                    if line.endswith(b"\n") or not _RESULT_START.startswith(line[: len(_RESULT_START)]):
                        raise InvalidArgument(
                            f"line {number} of {self._path} is not a result of jaxllm batch; name another results file"
                        ) from None
                    self._file.truncate(file.tell() - len(line))
                    return
        if not line.endswith(b"\n"):
            self._write(b"\n")


def _key(request: Any) -> str:
    return _dump(request, sort_keys=True)


def _dump(value: Any, **options: Any) -> str:
    """NaN and the infinities, which Python and pandas put in a job but JSON lacks, become null."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), **options)
