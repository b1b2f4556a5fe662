"""The draft model, whole on the mesh's first device. It needs no exchanges, however many hosts there are."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from jaxllm.engine.step import Step, mask_words
from jaxllm.models.config import ModelConfig

if TYPE_CHECKING:
    from jaxllm.runner.device import DeviceRunner


@dataclass(frozen=True)
class DraftRunner:
    """Runs the large model's steps on the small one.

    They share a tokenizer, but each may pad its vocabulary to another size. A token past the end stands as the last
    one, which can only spoil a guess.
    """

    runner: "DeviceRunner"
    small: ModelConfig
    large: ModelConfig

    def __call__(self, step: Step) -> np.ndarray:
        last, adjustments = self.small.vocab_size - 1, step.adjustments.copy()
        adjustments["token"] = np.minimum(adjustments["token"], last)
        tokens, layers = np.minimum(step.tokens, last), self.small.num_hidden_layers
        masks = step.masks[:, : mask_words(self.small.vocab_size)]
        self.runner.submit(replace(step, stop_layer=layers, tokens=tokens, adjustments=adjustments, masks=masks))
        samples = self.runner.collect().copy()
        samples["token"] = np.minimum(samples["token"], self.large.vocab_size - 1)
        return samples
