"""Times transformers on the same shapes, with its own random weights and its default `generate`."""

import functools
import time
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu.shapes import SCALES, Work
from benchmarks.gpu.timing import median_seconds

_STEPS = 32  # at most, as it takes longer over each


def measure(scale: str, model: str, work: str, device: str) -> dict[str, Any]:
    if device == "cuda" and not torch.cuda.is_available():
        return {"status": "skipped", "detail": "torch cannot see the card"}
    wanted = SCALES[scale].works[work]
    wanted = replace(wanted, steps=min(wanted.steps, _STEPS))
    try:
        loaded = _loaded(scale, model, device)
        _run(loaded, replace(wanted, steps=min(wanted.steps, 3)))
        seconds = median_seconds(lambda: _run(loaded, wanted))
    except torch.OutOfMemoryError:
        return {"status": "skipped", "detail": "transformers runs out of memory"}
    return {"tokens_per_second": wanted.streams * (wanted.steps or wanted.prompt) / seconds}


class _Clock(list[float]):
    """A streamer, which gets the prompt and then each step's tokens, all on the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _run(model: Any, work: Work) -> float:
    ids, clock = torch.randint(model.config.vocab_size, (work.streams, work.prompt), device=model.device), _Clock()
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    model.generate(ids, max_new_tokens=work.steps + 1, streamer=clock, **options)
    assert len(clock) == work.steps + 2, "transformers stopped early"
    return clock[-1] - clock[1 if work.steps else 0]


@functools.lru_cache(1)
def _loaded(scale: str, model: str, device: str) -> Any:
    config = AutoConfig.for_model(**SCALES[scale].shapes[model], eos_token_id=None)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
