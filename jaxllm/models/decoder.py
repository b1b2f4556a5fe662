"""What an architecture provides: its config reading, its parameters with their checkpoint names, and its maths."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Protocol, Self

import jax
from flax import nnx

from jaxllm.base.jsonfile import Settings
from jaxllm.mesh.plan import Dimensions
from jaxllm.models.config import ModelConfig
from jaxllm.models.declarations import Declaration
from jaxllm.models.layers import Vocabulary
from jaxllm.models.shard import Shard

# A multimodal checkpoint has the text model's tensors under this, and beside them those that read pictures.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")
_NOT_TEXT = ("vision_tower.*", "multi_modal_projector.*")
_USUAL_STEP = 8  # tokens. The balance of a pipeline matters only to several streams, which read more experts than one


class Attend(Protocol):
    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, sinks: jax.Array | None = None) -> jax.Array:
        """Causal attention over the sequence so far, scaled by head_dim ** -0.5, as the config describes it.

        q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim] -> [tokens, heads * head_dim]. `sinks` has one
        more score for each head's softmax, whose value is zero.
        """


class Decoder(nnx.Module):
    """A model is its vocabulary's `embed`, then `enter`, `block` for each layer, `leave` and the logits.

    The constructor declares one layer's parameters. Each is held as a stack, and `shard` says which layer is running.
    """

    model_type: ClassVar[str]  # as in config.json, for `register`. The registry names those that are built in
    prefix: ClassVar[str]  # of its tensors' names, in checkpoints that have one
    ignored: ClassVar[tuple[str, ...]] = ()  # patterns, as in fnmatch, for saved buffers that follow from the config
    renamed: ClassVar[tuple[tuple[str, str], ...]] = ()  # a part of a name in files, and what is declared in its place
    quantized_with: ClassVar[str | None] = None  # the quant_method in which it is published
    default_eos_token_ids: ClassVar[tuple[int, ...]] = ()  # for a config that names none
    config: ModelConfig
    vocabulary: Vocabulary

    @classmethod
    @abstractmethod
    def read_config(cls, settings: Settings) -> ModelConfig: ...

    @abstractmethod
    def __init__(self, config: ModelConfig) -> None: ...

    def enter(self, x: jax.Array, positions: jax.Array, shard: Shard) -> jax.Array:
        """Input embeddings -> the input of the first block."""
        return x

    @abstractmethod
    def block(self, x: jax.Array, attend: Attend, shard: Shard) -> jax.Array: ...

    @abstractmethod
    def leave(self, x: jax.Array, shard: Shard) -> jax.Array:
        """The last block's output -> the final hidden states, which are as wide as the embeddings."""

    def head(self, x: jax.Array, shard: Shard) -> jax.Array:
        """The last block's output -> float32 logits."""
        return self.vocabulary.logits(self.leave(x, shard), shard)

    def axis_sizes(self) -> dict[str, int]:
        """The size of each logical axis. An architecture may change or add some; its own are never split."""
        config, mixture = self.config, self.config.mixture
        count, size = (mixture.experts, mixture.intermediate_size) if mixture else (0, 0)
        return {
            "vocab": config.vocab_size,
            "embedding": config.embedding_size,
            "positions": config.max_position_embeddings,
            "hidden": config.hidden_size,
            "heads": config.num_attention_heads * config.head_dim,
            "kv_heads": config.num_key_value_heads * config.head_dim,
            "head_count": config.num_attention_heads,
            "head_dim": config.head_dim,
            "mlp": config.intermediate_size,
            **({"experts": count, "router": count, "expert_mlp": size} if mixture else {}),
        }

    # The rest is the same for every architecture.

    def split_heads(self, projections: list[jax.Array]) -> list[jax.Array]:
        """Each [tokens, heads * head_dim] -> [tokens, heads, head_dim], for as many heads as this device has."""
        return [x.reshape(len(x), -1, self.config.head_dim) for x in projections]

    def declared_name(self, saved: str) -> str | None:
        """What the declarations would call a tensor of a file, or None if it is one to ignore."""
        name = _TEXT_MODEL.sub("", saved).removeprefix(self.prefix)
        for old, new in self.renamed:
            name = name.replace(old, new)
        return None if any(fnmatchcase(name, pattern) for pattern in (*self.ignored, *_NOT_TEXT)) else name

    def declarations(self) -> dict[str, Declaration]:
        """By each parameter's dotted path in the model."""
        return {_dotted(path): weight.declaration for path, weight in nnx.to_flat_state(nnx.state(self))}

    def dimensions(self) -> Dimensions:
        sizes, layers, mixture = self.axis_sizes(), range(self.config.num_hidden_layers), self.config.mixture
        work = sum(  # the weights that a step reads
            sum(sizes[axis] for axis in matrix.rows)
            * sizes[matrix.columns]
            * len(matrix.among(layers))
            * (mixture.chosen_by(_USUAL_STEP) if mixture and matrix.experts else 1)
            for matrix in self.declarations().values()
            if matrix.columns and matrix.place == "layers"
        )
        return Dimensions(sizes, len(layers), sizes["vocab"] * sizes["embedding"] * len(layers) / work)

    def bind(self, params: Mapping[str, Any]) -> Self:
        """A copy of the model that holds `params`, which has the keys of `declarations`."""
        graph, state = nnx.split(self)
        return nnx.merge(graph, nnx.map_state(lambda path, weight: weight.replace(params[_dotted(path)]), state))


def _dotted(path: tuple) -> str:
    return ".".join(map(str, path))
