"""Matches the tensors that a model declares with those that a checkpoint has."""

import re
from dataclasses import dataclass, replace

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape
from jaxllm.kernels.formats import Quantized
from jaxllm.mesh.plan import plan_shards
from jaxllm.models.config import ModelConfig
from jaxllm.models.layers import Decoder
from jaxllm.models.registry import build_model
from jaxllm.weights.source import Slice, Source

HEAD = "lm_head.weight"
_DERIVED = re.compile(r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)")  # buffers that follow from the config


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as the source has it
    shape: tuple[int, ...]
    role: str | None  # of a matrix that may be quantized

    def check(self, source: Source) -> str:
        """Check the shape, and return the format."""
        info = source.info(self.name)
        if tuple(info.shape) != self.shape:
            raise InvalidArgument(
                f"{info.file}: {self.name} has the shape {list(info.shape)}, but config.json implies "
                f"{list(self.shape)}; check that both come from the same model"
            )
        return info.format


def declared_tensors(model: Decoder) -> dict[str, StoredTensor]:
    """Every tensor that the model needs, by its name without the prefix, and named as transformers saves it."""
    splits = plan_shards(model.config, MeshShape(1, 1)).splits
    tensors = {}
    for declaration in model.declarations().values():
        columns = (splits[declaration.columns].size,) if declaration.columns else ()
        for rows in declaration.rows:
            shape = (splits[rows.axis].size * (1 if rows.third is None else 3), *columns)
            for layer in range(model.config.num_hidden_layers if declaration.place == "layers" else 1):
                name = rows.name.format(layer)
                tensors[name] = StoredTensor(name if name == HEAD else model.prefix + name, shape, declaration.role)
    return tensors


def match_tensors(config: ModelConfig, source: Source) -> tuple[Decoder, dict[str, StoredTensor]]:
    """The model that fits the checkpoint, and its tensors under the source's names. None is missing or left over."""
    model = build_model(config)
    stored = {name.removeprefix(model.prefix): name for name in source.names() if not _DERIVED.fullmatch(name)}
    if config.tie_word_embeddings and HEAD in stored:
        embedding = model.vocabulary.weight.declaration.rows[0].name
        if embedding not in stored or _alike(source, stored[embedding], stored[HEAD]):
            stored.setdefault(embedding, stored.pop(HEAD))
        else:  # as transformers does: a head that was trained apart wins over the config
            model = build_model(replace(config, tie_word_embeddings=False))
    declared = declared_tensors(model)
    if missing := [tensor.name for name, tensor in declared.items() if name not in stored]:
        raise InvalidArgument(
            f"{source.name} lacks {_some(missing)}, which config.json implies; "
            "download the model again, or check that it is a complete causal language model"
        )
    if unused := [stored[name] for name in stored if name not in declared]:
        raise InvalidArgument(
            f"{source.name} has {_some(unused)}, for which a {config.model_type} model with this config.json has no "
            "use; check that the config belongs to the weights, or remove what is extra"
        )
    return model, {name: replace(tensor, name=stored[name]) for name, tensor in declared.items()}


def stored_tensors(config: ModelConfig, source: Source) -> list[StoredTensor]:
    tensors = list(match_tensors(config, source)[1].values())
    for tensor in tensors:
        tensor.check(source)
    return tensors


def _alike(source: Source, first: str, second: str) -> bool:
    """Compares a sample of rows: reading both whole would make every host download them."""
    shape = source.info(first).shape
    if shape != source.info(second).shape or len(shape) != 2:
        return False
    rows = range(shape[0] // 2, min(shape[0] // 2 + 16, shape[0]))
    slices = [Slice(name, rows, range(shape[1])) for name in (first, second)]
    source.fetch(slices)
    a, b = (part.blocks if isinstance(part, Quantized) else part for part in map(source.read, slices))
    return np.array_equal(a, b)


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
