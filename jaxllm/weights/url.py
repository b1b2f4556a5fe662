"""A converted checkpoint behind a URL. tensorstore fetches the chunks that this host needs, and they are cached."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import tensorstore
from huggingface_hub import constants

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.options import public_name
from jaxllm.base.progress import progress
from jaxllm.weights.checkpoint import MANIFEST
from jaxllm.weights.folder import Folder, write_atomically
from jaxllm.weights.secrecy import discreetly

DRIVERS = {"gs": "gcs", "s3": "s3", "http": "http", "https": "http"}
RETRIES = {"max_retries": 6, "initial_delay": "0.1s", "max_delay": "4s"}  # tensorstore's own last a quarter of an hour
PARALLEL_FILES = 16


class UrlFolder(Folder):
    def __init__(self, url: str) -> None:
        self.name = public_name(url)
        scheme = url.partition("://")[0].strip().lower()
        wrong = f"cannot open the URL {self.name}"
        if scheme not in DRIVERS:
            raise InvalidArgument(f"{wrong}: its scheme is not one of {', '.join(DRIVERS)}")
        with discreetly(lambda _: InvalidArgument(f"{wrong}: it is malformed; check it, and escape any # as %23")):
            parts, context = urlsplit(url), tensorstore.Context({f"{DRIVERS[scheme]}_request_retries": RETRIES})
            base = parts._replace(path=parts.path.rstrip("/") + "/").geturl()
            self._store = tensorstore.KvStore.open(base, context=context).result()
        manifest = self._read(MANIFEST)
        if manifest is None:
            raise InvalidArgument(
                f"there is no {self.describe(MANIFEST)}; a URL must hold the output of `jaxllm convert`, "
                "and a model on the hub goes by its id, such as org/name"
            )
        self._manifest = manifest
        # Each conversion writes its own id in the manifest, so a replaced checkpoint gets a new cache.
        self.manifest_digest = digest = hashlib.sha256(manifest).hexdigest()[:32]
        super().__init__(self.name, Path(constants.HF_ASSETS_CACHE, "jaxllm", digest).absolute())
        if super().size(MANIFEST) is None:
            self._store_locally(MANIFEST, manifest)

    def size(self, file: str) -> int | None:
        if not self.local(file).is_file() and (data := self._read(file)) is not None:
            self._keep({file: data})
        return super().size(file)

    def fetch(self, wanted: Mapping[str, Sequence[range] | None]) -> None:
        absent = [file for file in wanted if not self.local(file).is_file()]
        if not absent:
            return
        with progress(f"Downloading {self.name}", len(absent)) as advance, ThreadPoolExecutor(PARALLEL_FILES) as pool:
            for start in range(0, len(absent), PARALLEL_FILES):
                files = absent[start : start + PARALLEL_FILES]
                self._keep(dict(zip(files, pool.map(self._read, files), strict=True)))
                advance(len(files))

    def _keep(self, downloads: Mapping[str, bytes | None]) -> None:
        """Nothing enters the cache until the manifest is seen to be still the one that names the cache."""
        if self._read(MANIFEST) != self._manifest:
            raise Unavailable(f"{self.name} was replaced while it was being read; start again once its upload is done")
        for file, data in downloads.items():
            if data is None:
                raise self.missing(file)
            self._store_locally(file, data)

    def _read(self, file: str) -> bytes | None:
        failed = f"cannot download {self.describe(file)}"
        with discreetly(lambda error: Unavailable(f"{failed}: {_reason(error)}; check the URL and your access")):
            reply = self._store.read(file).result()
        return reply.value if reply.state == "value" else None

    def _store_locally(self, file: str, data: bytes) -> None:
        try:
            write_atomically(self.local(file), data)
        except OSError as error:
            raise self.cannot_store(error) from error


def _reason(error: Exception) -> str:
    """Only words that are tensorstore's or curl's own: the rest of the message quotes the URL and the reply."""
    text = str(error).partition("[http_response_body")[0]
    if status := re.search(r"\[HTTP code (\d{3})\]", text):
        return f"the store answers HTTP {status[1]}"
    kind = re.search(r"(?<=CURL error )[A-Za-z ]+", text) or re.match(r"[A-Z_]+(?=:)", text)
    return f"the request failed ({kind[0].strip() if kind else type(error).__name__})"
