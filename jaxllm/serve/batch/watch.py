"""`jaxllm batch --watch`: one of the runners that share a folder of job files."""

import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxllm.base.declare import boolean, check_fields, option, real
from jaxllm.base.errors import InvalidArgument, JaxllmError
from jaxllm.serve.batch.answers import Run, answer_file
from jaxllm.serve.batch.arrivals import SUFFIXES, Stillness, is_job_file, looks_unfinished, version_in, version_of
from jaxllm.serve.batch.claims import CLAIMS, Claim, ClaimLost, State

log = logging.getLogger(__name__)

_DOUBT = 15  # times `settle`, for a file that looks unfinished
_LONGEST_PAUSE = 1.0  # seconds between looks


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    until_done: bool = option(False, "With --watch: exit once every file in DIR has its results.", boolean, bool)
    settle: float = option(
        2.0,
        f"With --watch: seconds for which a file must be unchanged, or {_DOUBT} times that if it looks unfinished.",
        real(0.01, 86400),
        float,
    )
    claim_timeout: float = option(
        30.0,
        "With --watch: seconds without this runner's heartbeat after which another takes its file over.",
        real(0.1, 86400),
        float,
    )

    def __post_init__(self) -> None:
        check_fields(self)


class Watcher:
    def __init__(self, jobs: Path, results: Path, options: WatchOptions) -> None:
        if not jobs.is_dir():
            raise InvalidArgument(f"--watch needs a folder, and {jobs} is not one; create it, or name another")
        if results.exists() and results.samefile(jobs):
            raise InvalidArgument(f"results have the names of their job files; name a folder other than {jobs}")
        try:
            results.mkdir(exist_ok=True)
            (results / CLAIMS).mkdir(exist_ok=True)
        except OSError as error:
            raise InvalidArgument(f"cannot make the folder {error.filename}: {error.strerror}; name another") from None
        self._jobs, self._results, self._options = jobs, results, options
        self._files, self._claims = Stillness(), Stillness()
        self._done: dict[str, State] = {}
        self._stuck: dict[str, float] = {}  # when to try again, after a fault of the file system
        self._ignored: set[str] = set()  # these two are what the log has been told
        self._doubted: set[tuple[str, str]] = set()

    @property
    def failed(self) -> int:
        """Jobs, in the folder's files that are done."""
        return sum(state.failed for state in self._done.values())

    def watch(self, ready: Callable[[], Run]) -> None:
        """`ready` is called before each claim, and waits for the model. After Unavailable, this may be called again."""
        while not (self.look(ready) and self._options.until_done):
            time.sleep(min(self._options.settle / 4, _LONGEST_PAUSE))
        if self._stuck:
            raise JaxllmError(f"{self._jobs / min(self._stuck)} has no results; mend what the log says, and run again")

    def look(self, ready: Callable[[], Run]) -> bool:
        """Answer the files that are free, oldest first. True if there was nothing to do or to wait for."""
        versions, claimed, now = self._job_files(), self._claimed(), time.monotonic()
        self._files.keep(claimed | versions.keys())
        self._claims.keep(claimed)
        self._done = {n: done for n, done in self._done.items() if versions.get(n) == done.version and n in claimed}
        self._stuck = {name: until for name, until in self._stuck.items() if name in versions and now < until}
        self._doubted &= {*versions.items()}
        for name in claimed - versions.keys():
            if self._files.seconds(name, None) >= 2 * self._options.claim_timeout:
                self._forget(name)
        waiting = [name for name in versions if name not in self._done and name not in self._stuck]
        for name in [name for name in waiting if self._files.seconds(name, versions[name]) >= self._options.settle]:
            try:
                self._consider(name, versions[name], ready)
            except OSError as error:
                if isinstance(error, FileNotFoundError) and error.filename == str(self._jobs / name):
                    continue
                log.error("cannot answer %s for now: %s", self._jobs / name, error)
                pause = math.inf if self._options.until_done else self._options.claim_timeout
                self._stuck[name] = time.monotonic() + pause
        return not waiting

    def _job_files(self) -> dict[str, str]:
        """The version of each, oldest first."""
        found, ignored = [], set()
        for entry in list(os.scandir(self._jobs)):
            with suppress(OSError):  # it has gone, or is a link that leads nowhere
                if entry.is_file() and is_job_file(entry.name):
                    found.append((entry.stat().st_mtime_ns, entry.name, version_in(entry.stat())))
                elif entry.is_file() and not entry.name.startswith((".", "~$")):
                    ignored.add(entry.name)
        for name in sorted(ignored - self._ignored)[:10]:
            log.info("ignoring %s: a job file's name ends in %s", self._jobs / name, " or ".join(SUFFIXES))
        self._ignored = ignored
        return {name: version for _, name, version in sorted(found)}

    def _claimed(self) -> set[str]:
        with suppress(FileNotFoundError):
            return {*filter(is_job_file, os.listdir(self._results / CLAIMS))}
        return set()

    def _consider(self, name: str, version: str, ready: Callable[[], Run]) -> None:
        path, claim = self._jobs / name, Claim(self._results / name)
        seen = claim.read()
        if seen and (seen.phase, seen.version) == ("done", version):
            self._done[name] = seen
            return
        if self._is_held(name, seen) or version_of(path) != version or self._may_grow(name, version):
            return
        run, taken, blame = ready(), False, False
        try:
            claim.take(seen, version, self._options.claim_timeout)
            taken = True
            log.info("taking %s%s", path, f" over from {seen.owner}" if seen and seen.phase == "held" else "")
            answer_file(path, self._results / name, claim, run)
        except (ClaimLost, OSError) as error:
            if isinstance(error, OSError) and (not taken or claim.is_mine()):  # or the next holder deleted our file
                raise
            if taken:
                log.warning("another runner has taken %s over", path)
        except Exception as error:
            blame = not isinstance(error, InvalidArgument)  # which here is a wrong API key
            raise
        finally:
            claim.release(blame)
        if claim.state.phase == "done" and taken:
            self._done[name] = claim.state

    def _forget(self, name: str) -> None:
        claim = Claim(self._results / name)
        try:
            with suppress(OSError, ClaimLost):
                if not self._is_held(name, seen := claim.read()) and not version_of(self._jobs / name):
                    claim.take(seen, "", self._options.claim_timeout)
                    claim.forget()
        finally:
            claim.release()

    def _may_grow(self, name: str, version: str) -> bool:
        patience = _DOUBT * self._options.settle
        if not looks_unfinished(self._jobs / name) or self._files.seconds(name, version) >= patience:
            return False
        if (name, version) not in self._doubted:
            log.info("%s may still be being written; it is taken if it stays so for %g s", self._jobs / name, patience)
        self._doubted.add((name, version))
        return True

    def _is_held(self, name: str, state: State | None) -> bool:
        return state is not None and state.phase == "held" and self._claims.seconds(name, state) < state.timeout
