"""A converted checkpoint behind a URL. tensorstore fetches the chunks that this host needs, and they are cached."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import tensorstore
from huggingface_hub import constants

from jaxllm.base.errors import InvalidArgument, Unavailable
from jaxllm.base.progress import progress
from jaxllm.weights.checkpoint import MANIFEST, tensorstore_reason
from jaxllm.weights.folder import Folder, write_atomically

DRIVERS = {"gs": "gcs", "s3": "s3", "http": "http", "https": "http"}
RETRIES = {"max_retries": 6, "initial_delay": "0.1s", "max_delay": "4s"}  # tensorstore's own last a quarter of an hour
PARALLEL_FILES = 16


class UrlFolder(Folder):
    def __init__(self, url: str) -> None:
        self.name = url
        try:
            parts = urlsplit(url)
            if parts.scheme not in DRIVERS:
                raise ValueError(f"its scheme is not one of {', '.join(DRIVERS)}")
            context = tensorstore.Context({f"{DRIVERS[parts.scheme]}_request_retries": RETRIES})
            base = parts._replace(path=parts.path.rstrip("/") + "/").geturl()
            self._store = tensorstore.KvStore.open(base, context=context).result()
        except ValueError as error:
            raise InvalidArgument(f"cannot open the URL {url}: {tensorstore_reason(error)}") from error
        manifest = self._read(MANIFEST)
        if manifest is None:
            raise InvalidArgument(
                f"there is no {self.describe(MANIFEST)}; a URL must hold the output of `jaxllm convert`, "
                "and a model on the hub goes by its id, such as org/name"
            )
        self._manifest = manifest
        # Each conversion writes its own id in the manifest, so a replaced checkpoint gets a new cache.
        self.manifest_digest = digest = hashlib.sha256(manifest).hexdigest()[:32]
        super().__init__(url, Path(constants.HF_ASSETS_CACHE, "jaxllm", digest).absolute())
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
        try:
            reply = self._store.read(file).result()
        except ValueError as error:
            raise Unavailable(
                f"cannot download {self.describe(file)}: {tensorstore_reason(error)}; check the URL and your access"
            ) from error
        return reply.value if reply.state == "value" else None

    def _store_locally(self, file: str, data: bytes) -> None:
        try:
            write_atomically(self.local(file), data)
        except OSError as error:
            raise self.cannot_store(error) from error
