"""A runner with no device: pages hold token ids, and the next token is a hash of what a sequence's pages hold."""

import random
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np

from jaxllm.engine.engine import Engine
from jaxllm.engine.intake import Intake
from jaxllm.engine.step import PAGE_SIZE, SAMPLE, Description, Limits, Output

VOCAB, END = 50, 0


def digest(context, salt=0):
    return zlib.crc32(np.array(context, np.int32).tobytes(), salt)


def masked_draw(mask, drawn, draw, favourites):
    """`drawn` if it is allowed. But every other draw is of one of the allowed `favourites`, so that answers end."""
    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
    draw = random.Random(draw).getrandbits(32)  # a CRC's bits are too alike from one seed to the next
    if draw >> 16 & 1 and len(liked := favourites[bits[favourites] > 0]):
        return liked[draw % len(liked)]
    return drawn if bits[drawn] else (allowed := np.flatnonzero(bits))[draw % len(allowed)]


class PaperRunner:
    description = Description("1x1", "paper", "cpu", None)

    def __init__(self, limits, repeats=0.0):
        """`repeats` is the share of tokens that are the one from five places before."""
        self.limits, self.repeats = limits, repeats
        self.memory = np.full((limits.pages, PAGE_SIZE), -1, np.int32)
        self.in_flight = deque()
        self.history = []
        self.previous = [None] * limits.stages  # each lane's last samples

    def submit(self, step):
        limits = self.limits
        assert len(self.in_flight) < limits.depth
        assert 0 < len(step.tokens) <= limits.max_step_tokens and len(step.page_tables) <= limits.max_running
        assert len(step.rows) <= limits.max_rows and len(step.adjustments) <= limits.max_adjustments
        assert sorted(filter(None, step.rows["mask"])) == [*range(1, len(step.masks) + 1)]
        assert step.positions.max() < limits.max_context
        self.in_flight.append(step)
        self.history.append(step)

    def attend(self, step, sequence, token, position):
        """Store a token, and return its sequence so far."""
        table = step.page_tables[sequence]
        self.memory[table[position // PAGE_SIZE], position % PAGE_SIZE] = token
        return self.memory[table].ravel()[: position + 1]

    def collect(self):
        step, contexts = self.in_flight.popleft(), []
        for sequence in range(len(step.page_tables)):
            for index in range(step.starts[sequence], step.starts[sequence + 1]):
                token, position = step.tokens[index], step.positions[index]
                token = token if token >= 0 else self.previous[step.lane]["token"][-1 - token]
                contexts.append(self.attend(step, sequence, token, position))
        self.previous[step.lane] = samples = np.zeros(len(step.rows), SAMPLE)
        if step.output != Output.SAMPLES:
            return np.array([[digest(context) % 1000] for context in contexts], np.float32)
        for number, (row, sample) in enumerate(zip(step.rows, samples, strict=True)):
            own = step.adjustments[step.adjustment_starts[number] : step.adjustment_starts[number + 1]]
            assert own.tolist() == step.adjustments[step.adjustments["row"] == number].tolist()
            adjusted = np.sort(own[["token", "add"]])
            salt = zlib.crc32(repr(adjusted.tolist()).encode(), int(row["seed_low"]))
            context = contexts[row["index"]]
            draw = digest(context, salt)
            drawn = context[-5] if len(context) >= 5 and draw / 2**32 < self.repeats else draw % VOCAB
            if row["mask"]:
                drawn = masked_draw(step.masks[row["mask"] - 1], drawn, draw, own["token"][own["add"] > 0])
            sample["token"] = row["target"] if row["target"] >= 0 else drawn
            sample["logprob"] = -(digest(context, salt + int(sample["token"])) % 1000)
        return samples

    def close(self):
        pass


def paper_engine(pages=64, max_context=128, max_running=8, max_step_tokens=32, stages=1, speculate=False, **options):
    limits = Limits(pages, max_context, max_running, max_step_tokens, stages)
    config = SimpleNamespace(vocab_size=VOCAB, num_hidden_layers=2, eos_token_ids=(END,))
    return Engine(PaperRunner(limits), Intake(config, None, max_context), speculate=speculate, **options)
