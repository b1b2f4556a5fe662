"""From the `model` argument to its files. Imports no JAX."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import public_name
from jaxllm.models.quantization import OWN_FILES
from jaxllm.weights.checkpoint import MANIFEST, UNFINISHED, Checkpoint
from jaxllm.weights.folder import Folder
from jaxllm.weights.gguf import naming
from jaxllm.weights.packed.source import PackedSource
from jaxllm.weights.pretrained import WEIGHT_FILES, Pretrained
from jaxllm.weights.source import Source

if TYPE_CHECKING:
    from jaxllm.weights.gguf.source import Gguf

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_TOKENIZERS = {"tokenizer.json", "tokenizer.model", "vocab.json"}


def open_source(model: str | os.PathLike, revision: str | None = None) -> Source:
    """Open a folder, a GGUF file, a hub id or a checkpoint's URL. A folder wins over a hub id of the same spelling."""
    return source_in(find_model(model, revision))


def source_in(folder: Folder) -> Source:
    if folder.gguf:
        return _open_gguf(folder, folder.gguf)
    if folder.size(MANIFEST) is not None:
        return Checkpoint(folder)
    if folder.local(UNFINISHED).exists():
        raise InvalidArgument(f"{folder.name} is an unfinished conversion; let it end, or run `jaxllm convert` again")
    return PackedSource(Pretrained(folder))


def find_tokenizer(model: str) -> Callable[[str], Path | None]:
    """The files of a model that is wanted only for its tokenizer. A folder's own win over a GGUF file in it."""
    folder, choice = _find_folder(model, None)
    if choice is not None or _TOKENIZERS.isdisjoint(folder.listing()):
        folder.gguf = _choose_gguf(folder, choice)
    return _open_gguf(folder, folder.gguf).tokenizer_file if folder.gguf else source_in(folder).file


def find_model(model: str | os.PathLike, revision: str | None = None) -> Folder:
    """Its folder, in which `gguf` is settled."""
    folder, choice = _find_folder(model, revision)
    folder.gguf = _choose_gguf(folder, choice)
    return folder


def is_local(model: str) -> bool:
    """Whether the name is one of this host's paths, with or without a tag."""
    return os.path.exists(os.path.expanduser(model)) or os.path.isdir(os.path.expanduser(_split(model)[0]))


def open_folder(model: str | os.PathLike, revision: str | None = None, probe: str = "config.json") -> Folder:
    """`probe` is a file that the folder should have, for a mirror of the hub that cannot list them."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgument(f"model must be a hub id such as org/name, a folder or a URL, not {model!r}")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        folder = Folder(name, Path(path).absolute())
    elif os.path.exists(path):
        raise InvalidArgument(f"{name} is a file; give the folder that holds the config and the weights")
    elif "://" in name:
        from jaxllm.weights.url import UrlFolder  # a local model need not wait for these clients to load

        folder = UrlFolder(name)
    elif isinstance(model, str) and HUB_ID.fullmatch(name):
        from jaxllm.weights.hub import Hub

        return Hub(name, revision, probe)
    else:
        raise InvalidArgument(
            f"there is no folder {_shown(name)}; model must be a folder, a hub id such as org/name or a URL"
        )
    if revision is not None:
        raise InvalidArgument(f"revision {revision!r} applies to hub ids, and {folder.name} is not one; leave it out")
    return folder


def _find_folder(model: str | os.PathLike, revision: str | None) -> tuple[Folder, str | None]:
    """With the GGUF file or the tag that the name gives, if any."""
    if isinstance(model, str | os.PathLike) and isinstance(name := os.fspath(model), str):
        if _is_gguf_file(os.path.expanduser(name)):
            return open_folder(os.path.dirname(name) or ".", revision), os.path.basename(name)
        place, choice = _split(name)
        if choice and isinstance(model, str):
            return open_folder(place, revision, choice if naming.is_gguf(choice) else "config.json"), choice
        if naming.is_gguf(shown := _shown(name)) and not is_local(name):
            raise InvalidArgument(
                f"there is no file {shown}; give a GGUF file's path, or org/name:FILE.gguf for one on the hub"
            )
    return open_folder(model, revision), None


def _shown(name: str) -> str:
    return public_name(name) if "://" in name else name.partition("?")[0]  # it may be a URL that lacks its scheme


def _split(name: str) -> tuple[str, str | None]:
    """A folder or a hub id, and what follows its colon."""
    place, _, choice = name.rpartition(":")
    if not choice or "://" in name or "?" in name or os.path.exists(os.path.expanduser(name)):
        return name, None
    known = os.path.isdir(os.path.expanduser(place)) or ("/" in place and HUB_ID.fullmatch(place))
    return (place, choice) if known else (name, None)


def _is_gguf_file(path: str) -> bool:
    """Some tools keep one under a name that has no suffix."""
    if naming.is_gguf(path):
        return os.path.lexists(path) and not os.path.isdir(path)
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(4) == b"GGUF"
    return False


def _choose_gguf(folder: Folder, choice: str | None) -> str | None:
    """The first file of the GGUF model that is meant. With no choice made, a model in any other form comes first."""
    if choice and (naming.is_gguf(choice) or not folder.commit) and folder.size(choice) is not None:
        return naming.parts(choice)[0]
    files = folder.listing()
    models = naming.models_among(files)
    other = MANIFEST in files or ("config.json" in files and not {*WEIGHT_FILES, *OWN_FILES}.isdisjoint(files))
    if choice is None and (other or not models):
        return None
    if choice and naming.is_gguf(choice) and not models:
        raise folder.missing(choice)
    return naming.choose(folder.name, models, choice)


def _open_gguf(folder: Folder, file: str) -> "Gguf":
    from jaxllm.weights.gguf.source import Gguf  # other models need not wait for that package to load

    return Gguf(folder, file)
