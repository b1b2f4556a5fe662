"""A whole calibration: find the text, then go through the layers, keeping each as it is finished."""

import logging
from pathlib import Path

import numpy as np

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.progress import progress
from jaxllm.calibration.sweep import Sweep
from jaxllm.calibration.text import WAY_OUT, read_samples
from jaxllm.calibration.work import Work, fingerprint
from jaxllm.calibration.writing import first_tokens, write_samples
from jaxllm.models.hf_config import read_config
from jaxllm.text.tokenizer import load_tokenizer
from jaxllm.weights.convert import Calibrated
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import Tensors

log = logging.getLogger(__name__)

SAMPLES, LENGTH = 128, 96  # for the same tokens, many short samples do better than a few long ones


class Calibration:
    """For `convert`. Making one checks the text, and reads no weight."""

    def __init__(self, source: Source, text: Path | None = None) -> None:
        config, tokenizer = read_config(source.file), load_tokenizer(source.file)
        self.length = min(LENGTH, config.max_position_embeddings)
        bos = tokenizer.bos_token_id if tokenizer else None
        prefix = [bos] if tokenizer and bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        if text is None:  # the samples are only begun
            self.samples = np.array([[*prefix, id] for id in first_tokens(config.vocab_size, tokenizer, SAMPLES)])
            return
        if tokenizer is None:
            raise InvalidArgument(f"{source.name} has no tokenizer to read {text} with; add its files, {WAY_OUT}")
        self.samples = read_samples(text, tokenizer, prefix, SAMPLES, self.length)
        if (largest := self.samples.max()) >= config.vocab_size:
            raise InvalidArgument(
                f"{text} has the token {largest}, but {source.name} has only {config.vocab_size}; "
                f"check that the tokenizer is the model's, {WAY_OUT}"
            )

    def __call__(self, tensors: Tensors, wanted: set[str], folder: Path) -> Calibrated:
        samples, count = self.samples, tensors.model.config.num_hidden_layers
        work = Work(folder, fingerprint(tensors, samples.tolist(), self.length))
        log.info("calibrating on %d tokens; if it is interrupted, the same command goes on", len(samples) * self.length)
        if samples.shape[1] < self.length:
            samples = write_samples(tensors, work, samples, self.length)
        sweep = Sweep(tensors, wanted, samples, work.folder)
        if work.has("inputs"):
            (done,), x = work.load("inputs")
            log.info("resuming the calibration: %d of %d layers are done", done, count)
        else:
            done, x = 0, sweep.enter()
        with progress("Calibrating layers", count) as advance:
            advance(done)
            for layer in range(done, count):
                x, found = sweep.block(layer, x)
                for name in list(found):
                    work.save(f"blocks/{name}", found.pop(name))
                work.save("inputs", np.array([layer + 1]), x)  # last, since it says that the layer is finished
                advance(1)
        return lambda name: work.load(f"blocks/{name}")[0] if work.has(f"blocks/{name}") else None
