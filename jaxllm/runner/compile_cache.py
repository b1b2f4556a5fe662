"""Keeps compiled programs between runs, in JAX's persistent cache."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

log = logging.getLogger(__name__)


def enable_compile_cache() -> None:
    """In our own folder, unless the user has said where, or not to."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    with contextlib.suppress(OSError, RuntimeError):  # no home, or a read-only one
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxllm" / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            compilation_cache.set_cache_dir(str(folder))
            compilation_cache.reset_cache()  # JAX decides once whether it has a cache


@functools.cache
def replace_damaged_entries() -> None:
    """From now on, an entry that cannot be read is deleted and counts as a miss, so that JAX writes it again.

    JAX writes entries in place and never overwrites one. So a kill or a full disk leaves half an entry, which costs
    every later start a warning and a compile. JAX has no public hook here, and checking the whole folder at each start
    would take longer than the cache saves.
    """
    try:
        from jax._src import compilation_cache as private

        read = private.get_executable_and_time
    except (ImportError, AttributeError):  # a JAX that has moved it keeps its warning
        return

    def read_or_delete(cache_key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(cache_key, *arguments, **keywords)
        except Exception as error:
            if jax.config.jax_raise_persistent_cache_errors or not _delete(cache_key):  # type: ignore[attr-defined]
                raise
            log.debug("deleted %s from the compile cache: %s", cache_key, error)
            return None, None

    private.get_executable_and_time = read_or_delete


def _delete(key: str) -> bool:
    try:
        Path(jax.config.jax_compilation_cache_dir, f"{key}-cache").unlink()  # type: ignore[attr-defined]
    except OSError:  # it is read-only, or in a bucket
        return False
    return True
