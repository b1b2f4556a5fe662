"""Which runner has a job file, agreed through the file system with no locks and no common clock.

A job file has one empty token, `RESULTS/.claims/NAME/token/*`, whose name is the whole state of its claim. Every change
is a rename from the name last seen to one that was never used, so it fails if another came first. Each holder writes
answers only to a file of its own, beside `token`, and that file counts only while the token names it. So a runner that
wakes after a takeover can change nothing that anyone will read.
"""

import errno
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec

CLAIMS = ".claims"
_TOKEN = "token"
_BEATS = 6  # in a timeout


class ClaimLost(Exception):
    """Another runner changed the token first."""


class State(NamedTuple):
    phase: Literal["free", "held", "done"]
    owner: str  # who wrote this state
    beat: int = 0  # counts the changes
    timeout: float = 0.0  # seconds for which a living holder may leave it unchanged
    version: str = ""  # of the job file
    tries: int = 0  # at this version, since its last new answer
    answers: str = ""  # the file with those so far. If there is none, they are in the results file.
    failed: int = 0  # jobs, once it is done

    @property
    def name(self) -> str:
        return ",".join(map(str, self))


class Claim:
    """One attempt at the job file whose results go to `results`. Call `release` however it ends."""

    def __init__(self, results: Path) -> None:
        self._results, self._folder = results, results.parent / CLAIMS / results.name
        self._tokens = self._folder / _TOKEN
        host = re.sub("[^A-Za-z0-9.-]", "_", socket.gethostname())[:40]
        self.state = State("free", f"{host}-{os.getpid()}-{secrets.token_hex(6)}")
        self._owner = self.state.owner
        self.answers = self._folder / self._owner
        self.lost = False  # as far as is known
        self._file: BinaryIO | None = None
        self._changing, self._released = threading.RLock(), threading.Event()

    def read(self) -> State | None:
        """The token. Publishes the results of a runner that died just before it could."""
        if state := self._look():
            self._publish(state)
        return state

    def take(self, seen: State | None, version: str, timeout: float) -> None:
        """`seen` is what `read` gave. If it is held, the caller has seen it unchanged for its timeout."""
        self.state = seen or self._create()
        tries = self.state.tries if self.state.version == version else 0
        self._change(phase="held", timeout=timeout, version=version, tries=tries + 1)
        _sync(self._results.parent)  # so that a client of NFS looks up the results afresh
        threading.Thread(target=self._beat, daemon=True).start()

    def earlier_answers(self) -> Path:
        """The file to go on from, which may not exist."""
        earlier = self._folder / self.state.answers
        return earlier if self.state.answers and earlier.exists() else self._results

    def begin(self, lines: Iterable[bytes]) -> None:
        """Start `answers` with what is kept of the earlier ones, and delete all that earlier holders left."""
        self._file = self.answers.open("xb")
        self._file.writelines(lines)
        self._sync_answers()
        _sync(self._folder)
        left = self._leftovers()  # listed before a change that succeeds, so none is a later holder's
        self._change(answers=self._owner)
        _sync(self._tokens)
        _delete(left)

    def is_mine(self) -> bool:
        return (state := self._look()) is not None and state.owner == self._owner

    def progressed(self) -> None:
        if self.state.tries:
            self._change(tries=0)

    def finish(self, failed: int, publish: bool = True) -> None:
        """The change of the token decides. After it, any runner may move the answers to their place."""
        self._sync_answers()
        self._change(phase="done", tries=0, failed=failed, answers=self._owner if publish else "")
        self._publish(self.state)

    def forget(self) -> None:
        """Delete the claim that is held, and its answers."""
        left = self._leftovers()
        with self._changing:
            try:
                (self._tokens / self.state.name).unlink()
            except FileNotFoundError:
                raise ClaimLost from None
        _delete(left)
        with suppress(OSError):  # they are in use again
            self._tokens.rmdir()
            self._folder.rmdir()

    def release(self, blame: bool = False) -> None:
        """Let another runner go on at once. Only with `blame` does the attempt count against the file."""
        self._released.set()
        with suppress(OSError):
            if self._file:
                self._file.close()
        with suppress(OSError, ClaimLost), self._changing:  # if this fails, it is taken over
            state = self._look()  # a signal may have come between a change and its record
            if state and state.answers != self._owner:
                self.answers.unlink(missing_ok=True)
            if state and (state.phase, state.owner) == ("held", self._owner):
                self.state = state
                self._change(phase="free", tries=state.tries if blame else max(state.tries - 1, 0))

    def _look(self) -> State | None:
        names: list[str] = []
        with suppress(FileNotFoundError):
            names = os.listdir(self._tokens)
        for name in names:
            with suppress(msgspec.ValidationError):
                return msgspec.convert(name.split(","), State, strict=False)
        if names:
            raise OSError(errno.EINVAL, f"it holds {names[0]!r}, which is no claim; delete that", str(self._tokens))
        return None

    def _create(self) -> State:
        """A folder can be renamed only over one that is empty, so there is never a second token."""
        new = self._folder / f"{self._owner}.new"
        try:
            new.mkdir(parents=True)
            (new / self.state.name).touch()
            new.rename(self._tokens)
        except OSError as error:
            _delete([new])
            raise ClaimLost if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT) else error from None
        return self.state

    def _change(self, **changes: Any) -> None:
        with self._changing:
            new = self.state._replace(owner=self._owner, beat=self.state.beat + 1, **changes)
            try:
                (self._tokens / self.state.name).rename(self._tokens / new.name)
            except FileNotFoundError:
                if not (self._tokens / new.name).exists():  # NFS may report a rename that it repeated as failed
                    self.lost = True
                    raise ClaimLost from None
            self.state = new

    def _beat(self) -> None:
        while not self._released.wait(self.state.timeout / _BEATS) and not self.lost:
            with suppress(OSError, ClaimLost):
                with self._changing:
                    if self.state.phase == "held":
                        self._change()
                _sync(self.answers)  # or they would be lost with this host

    def _publish(self, state: State) -> None:
        if state.phase == "done" and state.answers and (self._folder / state.answers).exists():
            _sync(self._tokens)
            with suppress(FileNotFoundError):  # another runner was quicker
                (self._folder / state.answers).rename(self._results)
            _sync(self._results.parent)

    def _sync_answers(self) -> None:
        assert self._file
        self._file.flush()
        os.fsync(self._file.fileno())

    def _leftovers(self) -> list[Path]:
        return [path for path in self._folder.iterdir() if path not in (self._tokens, self.answers)]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot, for a folder
            raise
    finally:
        os.close(descriptor)


def _delete(paths: Iterable[Path]) -> None:
    """By path, where rmtree would follow a new folder that has just become the token's."""
    for path in paths:
        with suppress(OSError):
            if path.is_dir():
                _delete(path.iterdir())
                path.rmdir()
            else:
                path.unlink()
