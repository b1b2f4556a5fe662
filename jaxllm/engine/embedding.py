"""A request for one vector that stands for a text: a weighted sum of the model's final hidden states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxllm.base.declare import boolean, one_of
from jaxllm.engine.batch import Kind, MicroBatch
from jaxllm.engine.intake import Intake, is_chat
from jaxllm.engine.request import Request, not_finite
from jaxllm.engine.step import Output

# The weight of each position, from their numbers, which start at 1.
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": np.ones_like,
    "weighted_mean": lambda numbers: numbers,
    "last": lambda numbers: numbers == len(numbers),
}


class Embedding(Request):
    """Its sink gets a float32 vector."""

    def __init__(
        self,
        intake: Intake,
        prompt: Any,
        pooling: str | None,
        normalize: bool,
        name: str = "prompt",
        adapter: str | None = None,
    ) -> None:
        intake.check_whole("an embedding")
        super().__init__(Kind(0, intake.config.num_hidden_layers, Output.FINAL))
        self.adapter = intake.adapters.find(adapter)
        intake = intake.with_adapter(self.adapter)
        self._pooling = intake.default_pooling() if pooling is None else one_of(*POOLINGS)("pooling", pooling)
        self._normalize = boolean("normalize", normalize)
        self.tokens = intake.chat_ids(prompt) if is_chat(prompt) else intake.prompt_ids(prompt, name)

    def schedulable(self, runs_ahead: bool) -> int:
        return len(self.tokens)

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        batch.add(self, stop, tokens=self.tokens[self.scheduled : stop])

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        if not (finite := np.isfinite(output).all(axis=1)).all():
            raise not_finite("hidden states", start + int(finite.argmin()))
        if not start:  # also after a preemption or a recovery
            weights = POOLINGS[self._pooling](np.arange(1, len(self.tokens) + 1))
            self._weights, self._sum = weights / weights.sum(), np.zeros(output.shape[1])
        self._sum += np.einsum("t,tw->w", self._weights[start:stop], output)  # BLAS would wake threads of its own
        if stop == len(self.tokens):
            self.done = True
            self.sink((unit_length(self._sum) if self._normalize else self._sum).astype(np.float32))


def unit_length(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) or 1)
