"""Keeps compiled programs between runs: in JAX's persistent cache, or in our own where that would not help."""

import contextlib
import functools
import hashlib
import logging
import os
import secrets
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh

from jaxllm.base.host import cache_folder, processor
from jaxllm.weights.kept import make_room

log = logging.getLogger(__name__)

MAX_PROGRAM_BYTES = 1 << 30  # of all that are kept; one has some 200 kB


def enable_compile_cache() -> None:
    """In our own folder, unless the user has said where, or not to."""
    if jax.config.jax_compilation_cache_dir is not None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    if folder := cache_folder("xla"):
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache


def compile_program(lowered: jax.stages.Lowered, mesh: Mesh, options: dict[str, Any] | None = None) -> Callable:
    """JAX keeps programs only for process 0, so on CPUs each process of several keeps its own.

    Accelerators tune their programs together, and so must all compile or none. And JAX's cache must be out of use: a
    program that came from there is serialized without its code, which shows only when it runs.
    """
    config: Any = jax.config
    spread = mesh.is_multi_process and mesh.local_devices[0].platform == "cpu"
    ours = spread and config.jax_enable_compilation_cache and config.jax_compilation_cache_dir is None
    if not (ours and (folder := cache_folder("programs"))):
        return lowered.compile(options)
    devices = list(mesh.devices.flat)
    facts = lowered.as_text(), options, [device.id for device in devices], jax.process_index(), _compiler()
    path = folder / hashlib.sha256(repr(facts).encode()).hexdigest()
    try:
        os.utime(path)
        return deserialize_and_load(path.read_bytes(), lowered.in_tree, lowered.out_tree, execution_devices=devices)
    except Exception as error:  # it is missing or damaged
        log.debug("compiling %s: %s", path.name, error)
    program, part = lowered.compile(options), path.with_suffix(f".{secrets.token_hex(8)}")
    with contextlib.suppress(OSError, ValueError, NotImplementedError):  # a full disk, or JAX cannot store this one
        if make_room(folder, len(data := serialize(program)[0]), MAX_PROGRAM_BYTES):
            part.write_bytes(data)
            part.replace(path)
    return program


@functools.cache
def _compiler() -> tuple[str, ...]:
    return version("jax"), version("jaxlib"), os.environ.get("XLA_FLAGS", ""), processor()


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
