"""From the `model` argument to its files. Imports no JAX."""

import os
import re
from pathlib import Path

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import public_name
from jaxllm.weights.checkpoint import MANIFEST, UNFINISHED, Checkpoint
from jaxllm.weights.folder import Folder
from jaxllm.weights.headers import gguf_error
from jaxllm.weights.packed.source import PackedSource
from jaxllm.weights.pretrained import Pretrained
from jaxllm.weights.source import Source

HUB_ID = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def open_source(model: str | os.PathLike, revision: str | None = None) -> Source:
    """Open a folder, a hub id or a checkpoint's URL. A folder wins over a hub id of the same spelling."""
    return source_in(open_folder(model, revision))


def source_in(folder: Folder) -> Source:
    if folder.size(MANIFEST) is not None:
        return Checkpoint(folder)
    if folder.local(UNFINISHED).exists():
        raise InvalidArgument(f"{folder.name} is an unfinished conversion; let it end, or run `jaxllm convert` again")
    for file in folder.listing():
        if file.lower().endswith(".gguf") and folder.size("config.json") is None:
            raise gguf_error(folder.describe(file))
    return PackedSource(Pretrained(folder))


def open_folder(model: str | os.PathLike, revision: str | None = None) -> Folder:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if not isinstance(name, str) or not name.strip():
        raise InvalidArgument(f"model must be a hub id such as org/name, a folder or a URL, not {model!r}")
    path = os.path.expanduser(name)
    shown = public_name(name) if "://" in name else name.partition("?")[0]  # it may be a URL that lacks its scheme
    if os.path.isdir(path):
        folder = Folder(name, Path(path).absolute())
    elif name.lower().endswith(".gguf"):
        raise gguf_error(shown)
    elif "://" in name:
        from jaxllm.weights.url import UrlFolder  # a local model need not wait for these clients to load

        folder = UrlFolder(name)
    elif os.path.exists(path):
        raise InvalidArgument(f"{name} is a file; give the folder that holds config.json and the weights")
    elif isinstance(model, str) and HUB_ID.fullmatch(name):
        from jaxllm.weights.hub import Hub

        return Hub(name, revision)
    else:
        raise InvalidArgument(f"there is no folder {shown}; model must be a folder, a hub id such as org/name or a URL")
    if revision is not None:
        raise InvalidArgument(f"revision {revision!r} applies to hub ids, and {folder.name} is not one; leave it out")
    return folder
