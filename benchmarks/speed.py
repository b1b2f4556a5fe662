"""Tokens per second beside llama.cpp, on the same weights, token ids and threads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import jaxllm
from benchmarks import llamacpp
from benchmarks.gguf_files import gguf_file
from benchmarks.models import FORMATS, load
from benchmarks.pairs import Ratio, alternate, rate
from jaxllm.base.host import usable_cores

SETTINGS: dict[str, dict] = {  # of llama.cpp
    "plain": {},
    "flash": {"flash_attention": True},
    "flash, unified KV": {"flash_attention": True, "unified_kv": True},
    "flash, ubatch 128": {"flash_attention": True, "ubatch": 128},
}


@dataclass(frozen=True)
class Work:
    title: str
    streams: int
    prompt: int
    output: int
    context: int = 0  # tokens before the prompt, which both sides compute once, before the timing
    settings: Sequence[str] = ("plain", "flash")  # llama.cpp runs with the fastest of these

    @property
    def tokens(self) -> int:
        return self.streams * max(self.prompt, self.output)


WORKS = {
    "decode": Work("Decode, one stream", 1, 1, 48),
    "long": Work("Decode, 2,048 tokens of context", 1, 1, 24, context=2048),
    "batch": Work("Decode, 16 streams", 16, 1, 12, settings=("plain", "flash", "flash, unified KV")),
    "prefill": Work("Prefill, 512 tokens", 1, 512, 1, settings=("plain", "flash", "flash, ubatch 128")),
    "document": Work("Prefill, 8,000 tokens", 1, 8000, 1),
}
TRIAL_PROMPT, TRIAL_OUTPUT = 2048, 16  # most tokens of a run that only picks llama.cpp's settings


def compare_speed(model: str, format: str, works: Sequence[str], pairs: int) -> Iterator[tuple[str, Ratio, str]]:
    """For each work: jaxllm's rate over llama.cpp's, and the settings that llama.cpp did best with."""
    peer = llamacpp.Model(gguf_file(model, FORMATS[format]))
    for name in works:
        work = WORKS[name]
        with load(model, format, prefix_cache=bool(work.context), kv_cache_tokens=4096 + work.prompt) as llm:
            yield name, *compare_work(llm, peer, work, pairs)
    peer.close()


def compare_work(llm: jaxllm.LLM, peer: llamacpp.Model, work: Work, pairs: int) -> tuple[Ratio, str]:
    length = work.context + work.prompt
    prompts = np.random.default_rng(0).integers(3, peer.vocab_size, size=(work.streams, length)).tolist()

    def ours() -> None:
        completions = llm.generate(prompts, max_tokens=work.output, temperature=0, ignore_eos=True)
        assert all(completion.usage.completion_tokens == work.output for completion in completions)

    contexts, trials = [], []
    for name in work.settings:
        context = llamacpp.Context(peer, usable_cores(), work.streams, length + work.output, **SETTINGS[name])
        contexts.append(context)
        context.generate([prompt[: work.context or 16] for prompt in prompts], 1)
        short = [prompt[: work.context + TRIAL_PROMPT] for prompt in prompts]
        trials.append(rate(partial(context.generate, short, min(work.output, TRIAL_OUTPUT), work.context), 1))
    rounds = [[trial() for trial in trials] for _ in range(1 if work.prompt > 1 else 3)]
    best = int(np.max(rounds, axis=0).argmax())
    llm._runner.compile_all()
    llm.generate([prompt[: work.context + 1] for prompt in prompts], max_tokens=2)
    theirs = partial(contexts[best].generate, prompts, work.output, work.context)
    ratio = alternate(rate(ours, work.tokens), rate(theirs, work.tokens), pairs)
    for context in contexts:
        context.close()
    return ratio, work.settings[best]
