"""Imports users' architectures: those that `--import` names, and those that installed packages offer.

Nothing in a model's files chooses what is imported. And as Python may have been started in a model's folder, such a
folder is kept off `sys.path` meanwhile.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import logging
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from jaxllm.base.declare import check_fields, option, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.models.registry import REGISTERED, register

log = logging.getLogger(__name__)

ENTRY_POINTS = "jaxllm.architectures"

_importing = threading.RLock()


def _names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) and each for each in value):
        raise refuse(name, "a list of modules and Python files", value)
    return tuple(value)


@dataclass(frozen=True, kw_only=True)
class Imports:
    """They are no field of `Options`, which a leader sends to its workers."""

    import_: Sequence[str] = option((), "A module, or a .py file, that registers an architecture.", _names, list)

    def __post_init__(self) -> None:
        check_fields(self)


def import_architectures(names: Sequence[str]) -> None:
    for name in names:
        try:
            if name.lower().endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
                _import_file(Path(name).expanduser().resolve())
            else:
                with _search_path():
                    importlib.import_module(name)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            reason = "there is no such module; install it, or give the path of a .py file" if absent else _tell(error)
            raise InvalidArgument(f"cannot import {name}: {reason}") from error
    if names and not REGISTERED:
        raise InvalidArgument(f"{', '.join(names)} registered no architecture; put @jaxllm.register above the class")


@functools.cache
def import_installed() -> None:
    """An entry point is a class, or a module that registers some. One that fails must not stop other models."""
    with _search_path():
        for entry in entry_points(group=ENTRY_POINTS):
            try:
                found = entry.load()
                if entry.attr and not any(found in code.decoder.__bases__ for code in REGISTERED.values()):
                    register(found)
            except Exception as error:
                log.warning("skipped the entry point %s = %s: %s", entry.name, entry.value, _tell(error))


def _import_file(path: Path) -> None:
    """It may import the modules beside it, and they it, unless its name is that of another module."""
    if path.suffix.lower() != ".py" or not path.is_file():
        raise InvalidArgument(f"{path} is not a .py file; give one, or the name of a module")
    with _search_path(path.parent):
        name = path.stem if _is_module(path) else f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        if name in sys.modules:
            return
        spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:  # from its source, which is what its checksum is of: bytecode can miss a quick change
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise


def _is_module(path: Path) -> bool:
    with contextlib.suppress(ValueError):  # a module of that name was made by hand
        spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
        return bool(spec and spec.origin and Path(spec.origin).resolve() == path)
    return False


@contextlib.contextmanager
def _search_path(*more: Path) -> Iterator[None]:
    with _importing:
        added = [str(folder) for folder in more if str(folder) not in sys.path]
        sys.path += added
        hidden = [(index, entry) for index, entry in enumerate(sys.path) if _holds_a_model(Path(entry))]
        for index, _ in reversed(hidden):
            del sys.path[index]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for index, entry in hidden:
                sys.path.insert(index, entry)
            sys.path[:] = [entry for entry in sys.path if entry not in added]


def _holds_a_model(folder: Path) -> bool:
    with contextlib.suppress(InvalidArgument, OSError):
        if (config := folder / "config.json").is_file():
            return any(map(Settings.read(config).has, ("model_type", "architectures")))
    return False


def _tell(error: Exception) -> str:
    """With the last line of the user's file that ran, in place of a traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return ("" if isinstance(error, InvalidArgument) else f"{type(error).__name__}: ") + f"{error}{place}"
