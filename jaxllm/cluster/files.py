"""A leader serves byte ranges of its model's files, and workers keep what they fetch."""

import hashlib
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError, Unavailable
from jaxllm.base.jsonfile import read_json
from jaxllm.base.options import Options, public_name
from jaxllm.cluster.messages import Failed, Read, Result, SharedFolder, check_piece
from jaxllm.mesh.net.channel import Channel
from jaxllm.models.quantization import OWN_FILES
from jaxllm.runner.opening import OpenedModel
from jaxllm.weights.checkpoint import MANIFEST, WEIGHTS
from jaxllm.weights.folder import Folder, is_inside
from jaxllm.weights.gguf.naming import parts
from jaxllm.weights.locate import find_model, is_local, open_folder
from jaxllm.weights.mirror import Interrupted, Mirror
from jaxllm.weights.pretrained import WEIGHT_FILES, find_weights

PIECE_BYTES = 1 << 20
_NAMES = ("config.json", "generation_config.json", MANIFEST, *OWN_FILES, *WEIGHT_FILES)
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def share_model(opened: OpenedModel) -> tuple[Options, dict[str, SharedFolder], str | None]:
    """What makes every mesh load the same weights: the options, the folders to serve, and a URL's digest.

    An upload may be replaced, and a branch may move, while workers come and go.
    """
    options, shared = opened.options, {}
    if options.adapter:
        shared["adapter"] = share_adapter(options.adapter)
    if options.draft_model and is_local(options.draft_model):
        shared["draft_model"] = share(options.draft_model)
    if is_local(options.model):
        return options, shared | {"model": share(options.model)}, None
    version = opened.source.folder.root.name  # type: ignore[attr-defined]
    return (options, shared, version) if "://" in options.model else (replace(options, revision=version), shared, None)


def share(name: str) -> SharedFolder:
    """The files of a local model that a runner reads. Whatever else lies there stays private."""
    folder = find_model(name)
    root, files = folder.root, list(_NAMES)
    if folder.gguf:
        stamps = {file: stamp for file in parts(folder.gguf) if (stamp := _stamp(root / file))}
        return SharedFolder(folder.name, stamps, folder.gguf)
    with suppress(JaxllmError):
        files += filter(None, [find_weights(folder)])
    for index in dict.fromkeys(files):
        if index.endswith(".index.json") and (root / index).is_file():
            with suppress(JaxllmError, LookupError, AttributeError):  # the loader says what is wrong with it
                files += filter(is_inside, read_json(root / index)["weight_map"].values())
    if (root / MANIFEST).is_file():
        files += (path.relative_to(root).as_posix() for path in root.glob(f"{WEIGHTS}/*/c.*"))
    return SharedFolder(name, {file: stamp for file in sorted(set(files)) if (stamp := _stamp(root / file))})


def share_adapter(name: str) -> SharedFolder:
    """Only an adapter's own files. One on the hub is downloaded here, once, so that a later push changes nothing."""
    try:
        folder = open_folder(name)
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot open the adapter: {error}") from None
    if not folder.file(_ADAPTER_CONFIG):
        raise InvalidArgument(
            f"adapter {public_name(name)} has no {_ADAPTER_CONFIG}; give a folder from peft's save_pretrained()"
        )
    files = (_ADAPTER_CONFIG, next(filter(folder.file, _ADAPTER_WEIGHTS), None))
    stamps = {file: stamp for file in files if file and (stamp := _stamp(folder.local(file)))}
    return SharedFolder(name if folder.root == _root(name) else str(folder.root), stamps)


def send_bytes(channel: Channel, read: Read, folders: Mapping[str, SharedFolder]) -> None:
    shared = folders.get(read.folder)
    stamp = shared.files.get(read.file) if shared else None
    if not shared or not stamp or read.span.step != 1 or not 0 <= read.span.start <= read.span.stop <= stamp[0]:
        return channel.send(Failed(f"the leader does not serve bytes {read.span} of {read.file!r}"))
    path = _root(shared.name) / read.file
    if _stamp(path) != stamp:
        return channel.send(Failed(f"{path} has changed since the leader started; restart the leader"))
    with path.open("rb") as file:
        file.seek(read.span.start)
        for start in range(read.span.start, read.span.stop, PIECE_BYTES):
            channel.send(Result(np.frombuffer(file.read(min(PIECE_BYTES, read.span.stop - start)), np.uint8)))


def open_shared(option: str, shared: SharedFolder, connect: Callable[[], Channel]) -> Folder:
    """This host's own folder of that name, if it has the very same files. Otherwise the leader's."""
    root = _root(shared.name)
    same = all(_stamp(root / file) == stamp for file, stamp in shared.files.items())
    folder = Folder(shared.name, root) if same else _LeaderFolder(option, shared, connect)
    folder.gguf = shared.gguf
    return folder


def identify(shared: SharedFolder) -> object:
    """Changes when the files do. Image builders give all files one time, so an own copy's inodes count too."""
    inodes = []
    for file in shared.files:
        with suppress(OSError):
            inodes.append(((stat := (_root(shared.name) / file).stat()).st_ino, stat.st_ctime_ns))
    return shared, inodes


def open_pinned(model: str, revision: str | None, digest: str | None) -> Folder:
    """A model that each worker downloads itself. A URL's cache is named by the digest of its manifest."""
    folder = find_model(model, revision)
    if digest and folder.root.name != digest:
        raise Unavailable(f"{folder.name} has been replaced since the leader started; restore it or restart the leader")
    return folder


class _LeaderFolder(Mirror):
    def __init__(self, option: str, shared: SharedFolder, connect: Callable[[], Channel]) -> None:
        from huggingface_hub import constants

        version = hashlib.sha256(msgspec.json.encode(shared)).hexdigest()[:32]
        cache = Path(constants.HF_ASSETS_CACHE, "jaxllm", version).absolute()
        super().__init__(shared.name, cache / "files", cache / "parts")
        self._option, self._files, self._connect = option, shared.files, connect

    def listing(self) -> list[str]:
        return sorted(self._files)

    def remote_size(self, file: str) -> int | None:
        return self._files[file][0] if file in self._files else None

    def stream(self, file: str, span: range) -> Generator[tuple[int, bytes]]:
        try:
            with closing(self._connect()) as channel:
                channel.max_bytes = 2 * PIECE_BYTES
                channel.send(Read(self._option, file, span))
                offset = span.start
                while offset < span.stop:
                    if isinstance(reply := channel.receive(Result, Failed), Failed):
                        raise Unavailable(f"the leader at {channel.peer} refused: {reply.reason}")
                    check_piece(channel, reply.array, span.stop - offset)
                    yield offset, reply.array.tobytes()
                    offset += len(reply.array)
        except OSError as error:
            raise Interrupted(f"cannot fetch {self.describe(file)} from the leader: {error}") from error


def _root(name: str) -> Path:
    return Path(name).expanduser().absolute()


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        if path.is_file():
            return (stat := path.stat()).st_size, stat.st_mtime_ns
    return None
