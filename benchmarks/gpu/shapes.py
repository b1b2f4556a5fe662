"""The models that are timed, and the work that a row does with one."""

from dataclasses import dataclass

from jaxllm.cli.checks.tiny import TINY

_ROPE = {"max_position_embeddings": 32768, "rope_theta": 500000.0}
LARGE = {
    "llama": {  # Llama-3-8B
        **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "num_hidden_layers": 32},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336, **_ROPE},
    },
    "bloom": {  # BLOOM-7B1
        **{"model_type": "bloom", "vocab_size": 250880, "hidden_size": 4096, "num_hidden_layers": 30},
        "num_attention_heads": 32,
    },
    "mixture": {  # Qwen3-30B-A3B
        **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144, **_ROPE},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    },
}


@dataclass(frozen=True)
class Work:
    streams: int
    prompt: int  # tokens in each
    steps: int = 0  # of decoding, which are what is timed. With none, it is the prompt


@dataclass(frozen=True)
class Scale:
    shapes: dict[str, dict]
    step: int  # the most tokens in one
    long: int  # a multiple of that
    steps: int

    @property
    def works(self) -> dict[str, Work]:
        """Streams have prompts of one token, so they start and end together. A row needs one program, or two."""
        return {
            **{f"decode-{streams}": Work(streams, 1, self.steps) for streams in (1, 16, 64)},
            "prefill": Work(1, self.step),
            "long-prefill": Work(1, self.long),
            "long-decode": Work(1, self.long, self.steps),
        }


SCALES = {"large": Scale(LARGE, 2048, 16384, 128), "small": Scale(TINY, 64, 128, 4)}
