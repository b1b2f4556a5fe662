"""One commit of a Hugging Face repository, mirrored into the cache that other Hugging Face tools use.

huggingface_hub supplies the settings and the token. It cannot fetch a byte range or resume after a restart, so the
requests are made here.
"""

import logging
import os
import re
import uuid
from collections.abc import Generator
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.weights.folder import is_inside
from jaxllm.weights.mirror import Interrupted, Mirror, retry

log = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")
TRANSIENT = (408, 425, 429, 500, 502, 503, 504)


class Hub(Mirror):
    def __init__(self, repo: str, revision: str | None) -> None:
        self.name = repo
        self._revision = revision or "main"
        if not is_inside(self._revision):
            raise InvalidArgument(f"revision must be a branch, a tag or a commit, not {revision!r}")
        self._endpoint = constants.ENDPOINT
        self._cache = Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"
        self._offline = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None  # the reason, when we are
        self._blobs: dict[str, Path] = {}
        self._commit = self._resolve()
        super().__init__(repo, self._cache / "snapshots" / self._commit, self._cache / "jaxllm-parts" / self._commit)

    def listing(self) -> list[str]:
        if not self._offline:
            with suppress(JaxllmError, LookupError, TypeError):
                return [entry["rfilename"] for entry in self._describe_revision(self._commit)["siblings"]]
        return super().listing()

    def missing(self, file: str) -> JaxllmError:
        if self._offline:
            return Unavailable(
                f"{self.describe(file)} is not all in the cache, and {self._offline}; run once with access to the hub"
            )
        return super().missing(file)

    def remote_size(self, file: str) -> int | None:
        absent = self._cache / ".no_exist" / self._commit / file
        if self._offline or absent.exists():
            return None
        reply = self._head(self._commit, file)
        if reply.status_code == 404:
            _note(absent, "")
            return None
        # A large file answers with a redirect to its store, and gives its own facts in the X-Linked headers.
        size = reply.headers.get("x-linked-size") or reply.headers.get("content-length", "")
        if not size.isdecimal():
            raise Unavailable(f"{self._endpoint} gives no size for {self.describe(file)}; check HF_ENDPOINT")
        etag = (reply.headers.get("x-linked-etag") or reply.headers.get("etag", "")).removeprefix("W/").strip('"')
        if re.fullmatch(r"[\w-]+", etag):
            blob = self._blobs[file] = self._cache / "blobs" / etag
            if blob.is_file() and blob.stat().st_size == int(size):  # unchanged since an earlier commit
                self._link(file, blob)
        return int(size)

    def stream(self, file: str, span: range) -> Generator[tuple[int, bytes]]:
        if self._offline:
            raise self.missing(file)
        headers = {**_headers(), "Range": f"bytes={span.start}-{span.stop - 1}"}
        url, timeout = self._url(self._commit, file), constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            # httpx drops the token when a redirect leaves the hub's origin.
            with _client().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply:
                self._check(reply, self.describe(file))
                offset = self._first_byte(reply, file)
                for piece in reply.iter_raw():
                    yield offset, piece
                    offset += len(piece)
        except httpx.HTTPError as error:
            raise Interrupted(f"cannot download {self.describe(file)}: {error!r}; run again to resume") from error

    def keep(self, file: str, data: Path) -> None:
        if file not in self._blobs:
            retry(lambda: self.remote_size(file))
        blob = self._blobs.get(file)
        # The link comes first, so that readers find the bytes under one name or the other at every moment.
        if blob and self._link(file, blob):
            data.replace(blob)
        else:
            super().keep(file, data)

    def _first_byte(self, reply: httpx.Response, file: str) -> int:
        """Where the body starts in the file. A server that ignores Range starts at 0."""
        size = str(self.size(file))
        if reply.headers.get("content-encoding", "identity") == "identity":
            if reply.status_code == 200 and reply.headers.get("content-length", size) == size:
                return 0
            match = re.fullmatch(rf"bytes (\d+)-\d+/({size}|\*)", reply.headers.get("content-range", ""))
            if reply.status_code == 206 and match:
                return int(match[1])
        raise Interrupted(
            f"cannot download {self.describe(file)}: the reply (HTTP {reply.status_code}) is not part of a file "
            f"of {size} bytes; check HF_ENDPOINT and any proxy"
        )

    def _link(self, file: str, blob: Path) -> bool:
        link = self.local(file)
        try:
            blob.parent.mkdir(parents=True, exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            draft = blob.with_name(f"{uuid.uuid4().hex}.incomplete")
            draft.symlink_to(os.path.relpath(blob, link.parent))
            draft.replace(link)
        except OSError:
            return False  # a file system without links keeps files in the snapshot itself
        return True

    def _resolve(self) -> str:
        """The revision's commit, by one request; from the cache if the hub cannot say."""
        if COMMIT.fullmatch(self._revision):
            cached = self._revision
        else:
            ref = self._cache / "refs" / self._revision
            cached = ref.read_text().strip() if ref.is_file() else ""
        usable = bool(COMMIT.fullmatch(cached)) and (self._cache / "snapshots" / cached).is_dir()
        if usable and (self._offline or cached == self._revision):
            return cached
        if self._offline:
            raise Unavailable(
                f"{self.name} (revision {self._revision}) is not a folder, nor cached in {self._cache.parent}, "
                "and HF_HUB_OFFLINE is set; unset it to download the model"
            )
        try:
            commit = self._ask_commit() if usable else retry(self._ask_commit, patience=3)
        except JaxllmError as error:
            if not usable:
                raise
            log.warning("Using the cached copy of %s: %s", self.name, error)
            self._offline = f"the hub failed ({error})"
            return cached
        with suppress(OSError):
            (self._cache / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        if commit != cached:
            _note(self._cache / "refs" / self._revision, commit)
        return commit

    def _ask_commit(self) -> str:
        commit = self._head(self._revision, "config.json").headers.get("x-repo-commit")
        commit = commit or self._describe_revision(self._revision).get("sha")
        if not isinstance(commit, str) or not COMMIT.fullmatch(commit):
            raise Unavailable(f"{self._endpoint} names no commit for {self.name}; check HF_ENDPOINT and any proxy")
        return commit

    def _describe_revision(self, revision: str) -> dict:
        url = f"{self._endpoint}/api/models/{self.name}/revision/{quote(revision, safe='')}"
        reply = self._send(_client().build_request("GET", url, headers=_headers(), timeout=_timeout()))
        self._check(reply, self.name)
        with suppress(ValueError, TypeError):
            return dict(reply.json())
        return {}

    def _head(self, revision: str, file: str) -> httpx.Response:
        """The hub's facts on a file. A 404 that comes back means that only the file is absent."""
        reply = self._send(
            _client().build_request("HEAD", self._url(revision, file), headers=_headers(), timeout=_timeout())
        )
        if reply.status_code != 404 or reply.headers.get("x-error-code", "EntryNotFound") != "EntryNotFound":
            self._check(reply, self.describe(file))
        return reply

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Follow redirects up to the reply that describes the file, keeping the hub's own headers."""
        facts: dict[str, str] = {}
        try:
            for _ in range(10):
                reply = _client().send(request)
                facts = {
                    key: reply.headers[key] for key in ("x-repo-commit", "x-linked-etag") if key in reply.headers
                } | facts
                if reply.next_request is None or "x-linked-size" in reply.headers:
                    reply.headers.update(facts)
                    return reply
                request = reply.next_request
        except httpx.HTTPError as error:
            raise Interrupted(
                f"{self.name} is not a folder, and the hub at {self._endpoint} cannot be reached: {error!r}"
            ) from error
        raise Unavailable(f"{self._endpoint} redirects without end for {self.name}; check HF_ENDPOINT")

    def _check(self, reply: httpx.Response, what: str) -> None:
        status, code = reply.status_code, reply.headers.get("x-error-code")
        if status < 400:
            return
        if status in TRANSIENT:
            raise Interrupted(f"{self._endpoint} answers HTTP {status} for {what}; try again later")
        login = (
            "set HF_TOKEN or run `hf auth login`"
            if "Authorization" not in _headers()
            else "check that your token (HF_TOKEN) may read it"
        )
        if code == "GatedRepo":
            raise InvalidArgument(f"{what} is gated: ask for access at {self._endpoint}/{self.name}, then {login}")
        if code == "RevisionNotFound":
            raise InvalidArgument(f"{self.name} has no revision {self._revision!r}; give a branch, a tag or a commit")
        at = "" if self._revision == "main" else f" at revision {self._revision!r}"
        raise InvalidArgument(
            f"{self.name} is not a folder, and the hub does not give {what}{at} (HTTP {status}); "
            f"check the name, and for a private or gated model {login}"
        )

    def _url(self, revision: str, file: str) -> str:
        return f"{self._endpoint}/{self.name}/resolve/{quote(revision, safe='')}/{quote(file)}"


@cache
def _client() -> httpx.Client:
    return httpx.Client()


def _timeout() -> float:
    return constants.HF_HUB_ETAG_TIMEOUT


def _headers() -> dict[str, str]:
    headers = {"Accept-Encoding": "identity", "User-Agent": "jaxllm"}  # offsets count the file's own bytes
    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    if token and not re.fullmatch(r"[!-~]+", token):
        raise InvalidArgument("the Hugging Face token (HF_TOKEN) has spaces or special characters; copy it again")
    return headers | ({"Authorization": f"Bearer {token}"} if token else {})


def _note(path: Path, text: str) -> None:
    """Record a fact in the cache. A read-only cache works without."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        draft.write_text(text)
        draft.replace(path)
