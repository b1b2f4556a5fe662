"""A GGUF model as a `Source`. Only the rows that are asked for are downloaded and read."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, PoolingType

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.kernels.formats import FLOAT32, Format
from jaxllm.models.pooling import POOLING_FILE
from jaxllm.models.settings import MAX_HEAD_DIM
from jaxllm.text.gguf_vocabulary import end_tokens, tokenizer_files
from jaxllm.weights.folder import Folder
from jaxllm.weights.gguf import types
from jaxllm.weights.gguf.config import make_config, model_settings
from jaxllm.weights.gguf.derived import keep
from jaxllm.weights.gguf.families import Family, read_family
from jaxllm.weights.gguf.header import AGAIN, Entry, read_header, with_other_parts
from jaxllm.weights.gguf.views import ROPE_FACTORS, View, make_views
from jaxllm.weights.source import Slice, TensorInfo

BAND_VALUES = 1 << 19  # worked on at once, so that the temporaries stay in the processor's cache
_TOKENIZER_FILES = ("tokenizer", "chat_template", "additional_chat_templates/")  # how their names start
_POOLING: dict[int, str] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}

Convert = Callable[[np.ndarray, GGMLQuantizationType], np.ndarray]


class Gguf:
    quantize: str | None = None
    converted = True  # every matrix is [outputs, inputs], and a layer's experts lie end to end

    def __init__(self, folder: Folder, file: str) -> None:
        """`file` is the model's first."""
        self.name, self.folder, self._file = folder.describe(file), folder, file
        self._first = read_header(folder, file)

    def file(self, name: str) -> Path | None:
        if name == "config.json":
            return self._config
        if name == POOLING_FILE and (mode := _POOLING.get(self._settings.size("pooling_type", 0, least=0))):
            return keep(self.name, name, json.dumps({"pooling_mode": mode}).encode())
        return self.tokenizer_file(name)

    def tokenizer_file(self, name: str) -> Path | None:
        """It works whatever the architecture. A tokenizer that is not known is an error only from here on."""
        return self._tokenizer.get(name) if name.startswith(_TOKENIZER_FILES) else None

    def names(self) -> Collection[str]:
        return self._views.keys()

    def names_file(self) -> str:
        return self.name

    def quantized(self) -> Mapping[str, Format]:
        return {name: format for name in self._views if (format := self.info(name).format).quantized}

    def at_hand(self, name: str) -> bool:
        return all(self.folder.holds(entry.file, entry.span) for entry in self._view(name).entries)

    def info(self, name: str) -> TensorInfo:
        view = self._view(name)
        own, where = [entry.type for entry in view.entries], self.folder.describe(view.entries[0].file)
        format = FLOAT32 if view.shift else types.format_for(own)
        if not format.quantized:
            return TensorInfo(view.shape, format, where)
        widened = any(types.HELD.get(type) != format for type in own)
        return TensorInfo(view.shape, format, where, " and ".join(sorted({type.name for type in own})), widened)

    def fetch(self, slices: Sequence[Slice]) -> None:
        wanted = defaultdict(list)
        for part in slices:
            for run in self._view(part.name).runs(part.rows):
                wanted[run.entry.file].append(run.span)
        self.folder.fetch(wanted)

    def read(self, part: Slice) -> np.ndarray:
        view, format = self._view(part.name), self.info(part.name).format
        values = self._gather(view, part, format, partial(types.encode, format=format))
        return values - view.shift if view.shift else values

    def decode(self, part: Slice) -> np.ndarray:
        return self._gather(self._view(part.name), part, FLOAT32, types.decode)

    def _gather(self, view: View, part: Slice, format: Format, convert: Convert) -> np.ndarray:
        """Plain reads, because mapped pages would count as this process's memory."""
        width = view.shape[1] if view.shape[1:] else 1
        columns = range(width) if part.columns is None else part.columns
        values = np.empty(format.shape(len(part.rows), len(columns)), format.dtype)
        runs, wanted = list(view.runs(part.rows, max(BAND_VALUES // width, 1))), defaultdict(list)
        for run in runs:
            wanted[run.entry.file].append(run.span)
        self.folder.fetch(wanted)
        with ExitStack() as stack:
            streams = {file: stack.enter_context(self.folder.open(file)) for file in wanted}
            for run in runs if columns else ():
                streams[run.entry.file].seek(run.span.start)
                data = np.frombuffer(streams[run.entry.file].read(len(run.span)), np.uint8)
                if len(data) < len(run.span):
                    raise InvalidArgument(f"{self._where(run.entry)} was truncated while being read; {AGAIN}")
                rows = data.reshape(run.rows, -1)
                values[run.places] = self._cut(run.entry, rows, run.picked, columns, format, convert)
        return values if view.shape[1:] else values[:, 0]

    def _cut(
        self, entry: Entry, rows: np.ndarray, picked: np.ndarray, columns: range, format: Format, convert: Convert
    ) -> np.ndarray:
        """Convert the blocks that some columns touch, which may be wider than our groups, and drop the excess."""
        block, size = GGML_QUANT_SIZES[entry.type]
        block, size = max(block, format.group), size * max(format.group // block, 1)
        first, skipped = divmod(columns.start, block)
        try:
            values = convert(rows[picked, first * size : -(-columns.stop // block) * size], entry.type)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self._where(entry)} is damaged in {entry.name} ({error}); {AGAIN}") from error
        own = format.slice(range(skipped, skipped + len(columns)))
        return values[:, own.start : own.stop]

    def _where(self, entry: Entry) -> str:
        return self.folder.describe(entry.file)

    def _view(self, name: str) -> View:
        if name not in self._views:
            raise InvalidArgument(f"{self.name} has no tensor for {name}; check that it is a whole language model")
        return self._views[name]

    @cached_property
    def _family(self) -> Family:
        return read_family(self._first.metadata, self.name)

    @cached_property
    def _settings(self) -> Settings:
        return model_settings(self._first.metadata, self.name)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        header = with_other_parts(self.folder, self._file, self._first)
        refused = {name: f"number {type}" for name, type in header.unknown.items()}
        for name, entry in header.entries.items():
            vector = len(View.of(entry).shape) == 1
            if entry.type not in types.FLOATS and (vector or not types.is_readable(entry.type)):
                refused[name] = entry.type.name
        if refused:
            name, type = min(refused.items())
            raise InvalidArgument(
                f"{self.name} holds {name:.80} in the type {type}, which jaxllm does not read; "
                "use a file in another, such as Q4_K_M or Q8_0"
            )
        return header.entries

    @cached_property
    def _views(self) -> dict[str, View]:
        return make_views(self._family, self._settings, self._entries)

    @cached_property
    def _config(self) -> Path:
        family, metadata = self._family, self._first.metadata  # which may be refused with no more downloads
        factors = {name: self._factors(self._entries[name]) for name in ROPE_FACTORS if name in self._entries}
        config = make_config(family, self._settings, self._entries, factors) | {"eos_token_id": end_tokens(metadata)}
        return keep(self.name, "config.json", json.dumps(config, indent=2).encode())

    @cached_property
    def _tokenizer(self) -> dict[str, Path]:
        files = tokenizer_files(self._first.metadata, self.name)
        return {name: keep(self.name, name, data) for name, data in files.items()}

    def _factors(self, entry: Entry) -> list[float]:
        if len(entry.shape) > 1 or entry.shape[0] > MAX_HEAD_DIM:
            raise InvalidArgument(f"{self._where(entry)}: {entry.name} has the shape {list(entry.shape)}; {AGAIN}")
        whole = Slice(entry.name, range(entry.shape[0]))
        return self._gather(View.of(entry), whole, FLOAT32, types.decode).tolist()
