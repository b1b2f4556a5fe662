"""One commit of a Hugging Face repository. huggingface_hub caches its whole files, and `Mirror` its slices.

The request that resolves the revision also lists the commit's files, and the list is kept beside the slices. A model
lacks most of the files that we look for, and the list answers for those. So a warm start asks nothing more, and no
404, which may be a proxy's, is taken to mean that a file does not exist. A mirror that serves only files gives no list,
and is asked for each.
"""

import json
import logging
import re
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hf  # loads its parts on first use, and a warm start uses few
from huggingface_hub import constants, errors
from huggingface_hub.utils import get_token_to_send, http_backoff, http_stream_backoff, httpx

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.options import public_name
from jaxllm.weights.folder import is_inside, write_atomically
from jaxllm.weights.mirror import Interrupted, Mirror
from jaxllm.weights.secrecy import discreetly

log = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class Hub(Mirror):
    commit: str

    def __init__(self, repo: str, revision: str | None, probe: str = "config.json") -> None:
        """A mirror that gives no list tells the commit when it is asked for the file `probe`."""
        self.name, self._revision, self._probe = repo, revision or "main", probe
        if not is_inside(self._revision):
            raise InvalidArgument(f"revision must be a branch, a tag or a commit, not {revision!r}")
        self._cache = Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"
        self._offline: str | None = None  # why the cache must do alone, if it must
        self.commit, self._files = self._resolve()
        super().__init__(repo, self._cache / "snapshots" / self.commit, self._cache / "jaxllm-parts" / self.commit)

    def listing(self) -> list[str]:
        """Offline it is the list that was kept, so that a name means the same file as before."""
        return sorted(self._files or self._cached()[1]) or super().listing()

    def missing(self, file: str) -> JaxllmError:
        if self._offline:
            return Unavailable(
                f"{self.describe(file)} is not all in the cache, and {self._offline}; run once with access to the hub"
            )
        return super().missing(file)

    def remote_size(self, file: str) -> int | None:
        if file not in self._files and (self._files or self._offline):
            return None
        with self._explained(file):
            if not self._files and not self._commit_with(file, self.commit):
                return None
            found = hf.hf_hub_download(self.name, file, revision=self.commit, dry_run=True)
            if found.is_cached or found.file_size is None:  # the first is a file unchanged since an earlier commit
                return Path(hf.hf_hub_download(self.name, file, revision=self.commit)).stat().st_size
            return found.file_size

    def download(self, file: str, advance: Callable[[float], None]) -> bool:
        with self._explained(file):
            try:
                hf.hf_hub_download(self.name, file, revision=self.commit, tqdm_class=_bar_that_calls(advance))
            except errors.HfHubHTTPError as error:
                if error.response.is_server_error:  # the library retries these everywhere but in the transfer itself
                    raise Interrupted(str(self._explain(error, file))) from None
                raise
        return self.local(file).is_file()

    def stream(self, file: str, span: range) -> Generator[tuple[int, bytes]]:
        url = hf.hf_hub_url(self.name, file, revision=self.commit)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with self._explained(file):
            headers = _headers() | {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
            with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as reply:
                hf.hf_raise_for_status(reply)
                offset = self._first_byte(reply, file)
                try:
                    for piece in reply.iter_raw():
                        yield offset, piece
                        offset += len(piece)
                except httpx.TransportError as error:
                    problem = f"cannot download {self.describe(file)}: {_brief(error)}"
                    raise Interrupted(f"{problem}; run again to resume") from None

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

    def _resolve(self) -> tuple[str, set[str]]:
        """The revision's commit and its files. No files means that they are not known."""
        cached, files = self._cached()
        if constants.HF_HUB_OFFLINE:
            self._offline = "HF_HUB_OFFLINE is set"
            if cached:
                return cached, set()
            raise Unavailable(
                f"{self.name} (revision {self._revision}) is not a folder, nor cached in {self._cache.parent}, "
                "and HF_HUB_OFFLINE is set; unset it to download the model"
            )
        if cached == self._revision and files:
            return cached, files
        retries = 0 if files or cached == self._revision else 2 if cached else 5  # less patient with more in hand
        try:
            commit, listed = self._ask(retries)
        except JaxllmError as error:
            if not cached:
                raise
            log.warning("Using the cached copy of %s: %s", self.name, error)
            self._offline = None if files else f"the hub failed ({error})"
            return cached, files
        if (commit, listed) != (cached, files):
            with suppress(OSError):  # a read-only cache works without
                (self._cache / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
                write_atomically(self._cache / "jaxllm-parts" / f"{commit}.json", json.dumps(sorted(listed)).encode())
                if commit != self._revision:
                    write_atomically(self._cache / "refs" / self._revision, commit.encode())
        return commit, listed

    def _cached(self) -> tuple[str | None, set[str]]:
        """What `_resolve` found last time. A cache that other tools filled has the commit, but no list of files."""
        commit, files = self._revision, set()
        with suppress(OSError, ValueError, TypeError):
            if not COMMIT.fullmatch(commit):
                commit = (self._cache / "refs" / commit).read_text().strip()
            files = set(json.loads((self._cache / "jaxllm-parts" / f"{commit}.json").read_bytes()))
        usable = COMMIT.fullmatch(commit) and (self._cache / "snapshots" / commit).is_dir()
        return (commit, files) if usable else (None, set())

    def _ask(self, retries: int) -> tuple[str, set[str]]:
        """`hf.resolve_revision` makes the same request, but with no time limit and no retry, and drops the files."""
        url = f"{constants.ENDPOINT}/api/models/{self.name}/revision/{quote(self._revision, safe='')}"
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        with self._explained():
            reply = http_backoff("GET", url, headers=_headers(), timeout=timeout, max_retries=retries)
            lacks_api = reply.status_code == 404 and "x-error-code" not in reply.headers
            if lacks_api and COMMIT.fullmatch(commit := self._commit_with(self._probe, self._revision) or ""):
                return commit, set()
            hf.hf_raise_for_status(reply)
        with suppress(ValueError, LookupError, TypeError):
            model = reply.json()
            if COMMIT.fullmatch(model["sha"]):
                return model["sha"], {entry["rfilename"] for entry in model["siblings"]}
        hub = public_name(constants.ENDPOINT)
        raise Unavailable(f"{hub} names no commit for {self.name}; check HF_ENDPOINT and any proxy")

    def _commit_with(self, file: str, revision: str) -> str | None:
        """The revision's commit, if it has the file."""
        url = hf.hf_hub_url(self.name, file, revision=revision)
        reply = http_backoff(
            "HEAD", url, headers=_headers(), timeout=constants.HF_HUB_ETAG_TIMEOUT, follow_redirects=False
        )
        if reply.status_code == 404:
            return None
        if reply.is_error:
            hf.hf_raise_for_status(reply)
        return reply.headers.get("x-repo-commit", revision)

    def _explained(self, file: str | None = None) -> AbstractContextManager[None]:
        """Turn the library's errors into ours. They share no base: a proxy that needs a package is an ImportError."""
        if file and self._offline:
            raise self.missing(file)
        return discreetly(lambda error: self._explain(error, file))

    def _explain(self, error: BaseException, file: str | None) -> JaxllmError:
        if isinstance(error, UnicodeEncodeError | httpx.LocalProtocolError):
            return InvalidArgument("the Hugging Face token (HF_TOKEN) has special characters; copy it again")
        if isinstance(error, errors.LocalEntryNotFoundError):  # the cache was the library's last resort
            error = error.__cause__ or error
        hub = public_name(constants.ENDPOINT)
        lack = f"{self.describe(file)} is not all in the cache" if file else f"{self.name} is not a folder"
        if isinstance(error, httpx.TransportError):
            return Unavailable(f"{lack}, and the hub at {hub} cannot be reached: {_brief(error)}; check the network")
        if file and isinstance(error, OSError) and error.errno:
            return self.cannot_store(error)
        if not isinstance(error, errors.HfHubHTTPError):
            return Unavailable(f"{lack}, and the request to {hub} failed: {_brief(error)}")

        status = error.response.status_code
        login = "check that your token (HF_TOKEN) may read it"
        if not get_token_to_send(None):
            login = "set HF_TOKEN or run `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            return InvalidArgument(f"{self.name} is gated: ask for access at {hub}/{self.name}, then {login}")
        if isinstance(error, errors.RevisionNotFoundError):
            return InvalidArgument(f"{self.name} has no revision {self._revision!r}; give a branch, a tag or a commit")
        if status in (408, 429) or status >= 500 or (file and status == 404):  # the hub has listed that file
            return Unavailable(f"{lack}, and {hub} answers HTTP {status}; try again later, and check any proxy")
        at = "" if self._revision == "main" else f" at revision {self._revision!r}"
        return InvalidArgument(
            f"{lack}, and the hub does not give it{at} (HTTP {status}); "
            f"check the name, and for a private or gated model {login}"
        )


def _brief(error: BaseException) -> str:
    """The error's kind, and its text only where that comes from this machine: others quote the URL or the reply."""
    local = isinstance(error, httpx.NetworkError | httpx.TimeoutException | ImportError)
    return repr(error) if local else type(error).__name__


def _headers() -> dict[str, str]:
    """Not `build_hf_headers`, whose telemetry can cost a warm start a second request."""
    token = get_token_to_send(None)
    return {"User-Agent": "jaxllm"} | ({"Authorization": f"Bearer {token}"} if token else {})


def _bar_that_calls(advance: Callable[[float], None]) -> Any:
    """A tqdm class that draws nothing, so that the library's downloads advance our one bar."""
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

        def update_transfer(self, *args: Any, **options: Any) -> None:
            """Xet also counts the bytes on the wire. Without these two methods it would count them in `update`."""

        set_transfer_postfix_str = update_transfer

    return Bar
