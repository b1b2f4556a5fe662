"""SmolLM3: Llama with no rotation in every fourth layer."""

from dataclasses import replace

from jaxllm.base.jsonfile import Settings
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Llama
from jaxllm.models.settings import read_layers, read_windows


class SmolLM3(Llama):
    default_eos_token_ids = (128001,)

    @classmethod
    def read_config(cls, settings: Settings) -> ModelConfig:
        defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "tie_word_embeddings": True}
        config = super().read_config(settings.over(**defaults, rope_theta=2e6))
        layers, interval = config.num_hidden_layers, settings.size("no_rope_layer_interval", 4)
        rotates = read_layers(settings, "no_rope_layers") or [(layer + 1) % interval for layer in range(layers)]
        if len(rotates) < layers:
            raise settings.wrong("no_rope_layers", f"a list of {layers} entries: 1 for a layer with RoPE, else 0")
        enabled = settings.flag("use_sliding_window", False)
        windows = read_windows(settings, layers, None, enabled, lambda layer: not rotates[layer])
        return replace(
            config, windows=windows, layer_ropes=tuple(config.rope if on else None for on in rotates[:layers])
        )
