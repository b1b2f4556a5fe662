"""From options to a model's files, config and tokenizer. Nothing here starts JAX's devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial

from jaxllm.base.adapter_options import DEFAULT_SLOTS, room_for
from jaxllm.base.errors import InvalidArgument, OutOfMemory
from jaxllm.base.options import Options, public_name
from jaxllm.engine.adapters import Adapters
from jaxllm.engine.intake import Intake
from jaxllm.models.config import ModelConfig
from jaxllm.models.generation_defaults import warn_of_generation_defaults
from jaxllm.models.hf_config import read_config
from jaxllm.models.pooling import read_pooling
from jaxllm.planning.capacity import draft_bytes
from jaxllm.runner.adapter_reading import read_adapter
from jaxllm.runner.identity import model_identity
from jaxllm.text.adapter_tokenizer import load_adapted_tokenizer
from jaxllm.text.tokenizer import Tokenizer, load_tokenizer
from jaxllm.weights.adapter import AdaptedTensors
from jaxllm.weights.adapter_config import open_adapter
from jaxllm.weights.locate import find_tokenizer, open_source
from jaxllm.weights.published import with_stored_formats
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import SavedTensors, Tensors


@dataclass(frozen=True)
class OpenedModel:
    options: Options  # whose `quantize` is settled, as a checkpoint may bring its own, and its room for adapters
    source: Source
    config: ModelConfig
    draft: "OpenedModel | None" = None
    adapters: Adapters = field(default_factory=Adapters)

    @property
    def draft_bytes(self) -> int:
        """What its draft model takes of the mesh's first device."""
        return draft_bytes(self.draft.config, self.draft.options, self.options, self.config) if self.draft else 0

    def intake(self, tokenizer: Tokenizer | None, max_context: int) -> Intake:
        pooling = cache(partial(read_pooling, self.source.file))
        return Intake(
            self.config,
            tokenizer,
            max_context,
            default_pooling=pooling,
            adapters=self.adapters,
            layers=self.options.layers,
            identity=self._identity,
        )

    def _identity(self) -> dict[str, str]:
        tensors = open_tensors(self, compare_head=False)  # which might download both
        return model_identity(self.config, self.source.folder, tensors)  # type: ignore[attr-defined]


def open_model(options: Options, source: Source | None = None, draft_source: Source | None = None) -> OpenedModel:
    """The sources stand in for `options.model` and `draft_model`, where the files are reached in another way."""
    source = source or open_source(options.model, options.revision)
    if options.quantize and source.quantize not in (None, options.quantize):
        raise InvalidArgument(
            f"quantize is {options.quantize!r}, but {source.name} was converted to {source.quantize}; "
            "leave quantize out, or convert the original model again"
        )
    config = with_stored_formats(read_config(source.file), source)
    if options.adapter and config.stored_formats:  # it may widen what it changes, and the planner must know
        adapted = AdaptedTensors(options.adapter, SavedTensors(config, source, options.layers))
        config = replace(config, stored_formats=adapted.stored_formats(dict(config.stored_formats)))
    warn_of_generation_defaults(source.file)
    draft = _open_draft(options, options.draft_model, draft_source) if options.draft_model else None
    adapters = Adapters(partial(read_adapter, options, source, config), options.max_adapter_rank)
    for name, files in options.adapters or ():
        adapters.add(name, adapters.read(name, files))
    options = with_room(options, max((adapter.rank for adapter in adapters.named.values()), default=0))
    return OpenedModel(replace(options, quantize=options.quantize or source.quantize), source, config, draft, adapters)


def with_room(options: Options, rank: int) -> Options:
    """With both limits on adapters settled, if there are to be any."""
    if not (options.adapters or options.max_adapters or options.max_adapter_rank):
        return options
    slots, rank = options.max_adapters or DEFAULT_SLOTS, options.max_adapter_rank or room_for(rank)
    return replace(options, max_adapters=slots, max_adapter_rank=rank)


def _open_draft(options: Options, name: str, source: Source | None) -> OpenedModel:
    """A guess need not be exact, so the draft model is held as int8 unless it was converted to something smaller."""
    with about_the_draft():
        source = source or open_source(name)
        own = Options(name, quantize=source.quantize or "int8", kernels=options.kernels, threads=options.threads)
        own = replace(own, kv_dtype=options.kv_dtype)
        return OpenedModel(own, source, with_stored_formats(read_config(source.file), source))


@contextmanager
def about_the_draft() -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise OutOfMemory(
            "draft_model does not fit beside the model; leave it out, choose a smaller one, or quantize the model",
            param="draft_model",
        ) from None
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot use draft_model: {error}", param="draft_model") from None


def open_tensors(opened: OpenedModel, compare_head: bool = True) -> Tensors:
    """With the adapter, if there is one. Only the list of tensors is read."""
    tensors = SavedTensors(opened.config, opened.source, opened.options.layers, compare_head)
    return AdaptedTensors(opened.options.adapter, tensors) if opened.options.adapter else tensors


def open_tokenizer(opened: OpenedModel) -> Tokenizer | None:
    """A draft model must have the same. Where either has none, only the sizes of the vocabularies can be compared."""
    tokenizer = _own_tokenizer(opened)
    if draft := opened.draft:
        with about_the_draft():
            if tokenizer and (other := _own_tokenizer(draft)):
                difference = other.difference(tokenizer)
            else:
                sizes = draft.config.vocab_size, opened.config.vocab_size
                difference = "it has {} tokens, not {}".format(*sizes) if sizes[0] != sizes[1] else None
            if difference:
                raise InvalidArgument(
                    f"the tokenizer of {draft.source.name} is not that of {opened.source.name}: {difference}; "
                    "choose a small model of the same family"
                )
    return tokenizer


def _own_tokenizer(opened: OpenedModel) -> Tokenizer | None:
    options = opened.options
    if options.tokenizer is None and options.adapter:
        return load_adapted_tokenizer(opened.source.file, [open_adapter(options.adapter).file], options.chat_template)
    if options.tokenizer is None:
        return load_tokenizer(opened.source.file, options.chat_template)
    if (tokenizer := load_tokenizer(find_tokenizer(options.tokenizer), options.chat_template)) is None:
        raise InvalidArgument(f"tokenizer {public_name(options.tokenizer)!r} has no tokenizer.json or tokenizer.model")
    return tokenizer
