"""What jaxllm knows of a model's shape, whatever its architecture."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rope:
    """Rotary embeddings with any scaling already applied."""

    frequencies: tuple[float, ...]  # float32 radians per position. Each turns a pair of a head's first dimensions
    magnitude: float = 1.0  # multiplies cos and sin
    # LongRoPE: a sequence of more than `short_length` tokens has other frequencies, from its first token on.
    long_frequencies: tuple[float, ...] = ()
    short_length: int = 0


@dataclass(frozen=True)
class Mixture:
    """The experts that take the place of the MLP."""

    experts: int  # in a layer
    chosen: int  # by each token
    intermediate_size: int  # of one expert
    renormalize: bool = True  # the weights of the chosen experts add up to 1
    layers: tuple[int, ...] | None = None  # that have experts, if some have a plain MLP
    format: str | None = None  # of their matrices, if the config says that they are published quantized

    def chosen_by(self, tokens: float) -> float:
        """How many different experts so many tokens choose, on average, if all are equally likely."""
        return self.experts * (1 - (1 - self.chosen / self.experts) ** tokens)


@dataclass(frozen=True, eq=False, repr=False)
class UserCode:
    """An architecture as `register` took it. A config holds on to it, so an open model outlasts a later `register`."""

    decoder: Any  # the subclass of Decoder
    checksum: str  # of its source, for hosts to compare

    def __repr__(self) -> str:
        return f"{self.decoder.__name__:.16} with checksum {self.checksum}"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's settings, under the names that transformers gives them for Llama. An architecture may subclass it."""

    model_type: str = ""  # this and the next three are filled in for every architecture alike
    user_code: UserCode | None = None  # unless the architecture is built in
    dtype: str | None = None  # as the config declares it; the tensors have the last word
    eos_token_ids: tuple[int, ...] = ()
    # For the planner: each tensor that the files hold quantized, with the name of its format.
    stored_formats: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    embedding_size: int = 0  # by default hidden_size, from which it differs in OPT-350m's layout
    mixture: Mixture | None = None

    # What `attend` does.
    windows: tuple[int, ...] = ()  # for each layer, how many tokens a token sees, itself included; by default 0: all
    rope: Rope | None = None
    layer_ropes: tuple[Rope | None, ...] = ()  # for each layer, if they do not all have `rope`
    alibi: bool = False
    score_cap: float = 0.0  # scores become cap * tanh(score / cap); 0 is none

    # Only the architecture's own code reads the rest.
    norm_eps: float = 1e-5
    activation: str = "silu"  # a key of `layers.ACTIVATIONS`
    gated_mlp: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    score_scale: float = 0.0  # of attention's scores, if it is not head_dim ** -0.5
    norm_first: bool = True  # False puts each norm after its residual sum
    final_norm: bool = True
    residual_from_norm: bool = False  # the residual is taken after the norm, not before it

    def __post_init__(self) -> None:
        object.__setattr__(self, "embedding_size", self.embedding_size or self.hidden_size)
        object.__setattr__(self, "windows", self.windows or (0,) * self.num_hidden_layers)

    @property
    def code_checksum(self) -> str:
        return self.user_code.checksum if self.user_code else ""

    def width_at(self, layer: int) -> int:
        """The width of what a range of layers takes if it starts at `layer`, or gives if it stops there."""
        return self.hidden_size if layer else self.embedding_size
