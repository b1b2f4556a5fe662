"""A model for lm-evaluation-harness. `python -m jaxllm.harness` is its command line, with `--model jaxllm` added."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from jaxllm.api.llm import LLM
from jaxllm.base.adapter_options import picks_by_name
from jaxllm.base.declare import check_names
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import DEFAULT_MODEL
from jaxllm.base.progress import progress
from jaxllm.engine.sampling import Sampling

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise ImportError(f"jaxllm.harness needs lm-eval ({error}); pip install 'jaxllm[eval]'") from error

_BATCH = 512  # requests between updates of the progress bar and the harness's cache


@register_model("jaxllm")
class HarnessLM(TemplateLM):
    """Tokenizes, truncates and stops as the harness's transformers back end does.

    `pretrained` is an LLM, or a model to load with `options`. The engine does its own batching and placement, so the
    harness's `batch_size`, `max_batch_size` and `device` have no effect. `adapter` may name one of the model's.
    """

    def __init__(self, pretrained: LLM | str | os.PathLike = DEFAULT_MODEL, **options: Any) -> None:
        super().__init__()
        for unused in ("batch_size", "max_batch_size", "device"):
            options.pop(unused, None)
        if "max_length" in options:
            options["max_context"] = options.pop("max_length")
        named = isinstance(pretrained, LLM) or picks_by_name(options)
        self._adapter: str | None = options.pop("adapter", None) if named else None
        if options.get("adapters") and not named:
            raise InvalidArgument("adapters is given, but none is evaluated; name one with adapter=", param="adapter")
        if isinstance(pretrained, LLM) and options:
            raise InvalidArgument(f"the model is already loaded; give {', '.join(options)} to LLM")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        intake = self.llm._engine.intake
        intake = intake.with_adapter(intake.adapters.find(self._adapter))
        if intake.tokenizer is None or intake.tokenizer.eos_token_id is None:
            raise InvalidArgument("the harness needs a tokenizer with an eos_token; pass tokenizer=")
        self._text, self._eos, self.max_length = intake.tokenizer, intake.tokenizer.eos_token_id, intake.max_context
        self._name = str(options.get("tokenizer", pretrained))

    @property
    def eot_token_id(self) -> int:
        return self._eos

    @property
    def prefix_token_id(self) -> int:
        return self._eos if self._text.bos_token_id is None else self._text.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._text.template.render(chat_history, {"continue_final_message": not add_generation_prompt})

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **unused: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._text.decode([self.prefix_token_id]))
        return self._text.encode(string, add_special_tokens)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def run(texts: Sequence[tuple[str]]) -> list[float]:
            windows = [self._windows(text) for (text,) in texts]
            results = iter(self._likelihoods([window for own in windows for window in own]))
            return [sum(logprob for logprob, _ in islice(results, len(own))) for own in windows]

        texts = [request.args for request in requests]
        return list(self._in_batches("loglikelihood_rolling", run, texts, texts))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        def run(pairs: Sequence[tuple[str, dict]]) -> list[str]:
            prompts, samplings, stops = zip(*(self._generation(*pair) for pair in pairs), strict=True)
            completions = self.llm.generate(prompts, sampling=samplings)
            texts = [self._text.decode(done.token_ids, skip_special_tokens=True) for done in completions]
            return [postprocess_generated_text(text, until, None) for text, until in zip(texts, stops, strict=True)]

        pairs = [request.args for request in requests]
        return list(self._in_batches("generate_until", run, pairs, pairs))

    def _loglikelihood_tokens(self, requests: list[tuple], **unused: Any) -> list[tuple[float, bool]]:
        keys, pairs = [request[0] for request in requests], [request[1:] for request in requests]
        return list(self._in_batches("loglikelihood", self._likelihoods, pairs, keys))

    def _likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Of each continuation, given as much of its context as fits."""
        if (longest := max((len(ending) for _, ending in pairs), default=0)) > self.max_length:
            raise InvalidArgument(
                f"a continuation has {longest} tokens, but max_context is {self.max_length}; raise it"
            )
        prefix = [self.prefix_token_id]  # for a context that is all spaces
        cut = [(((context or prefix) + ending)[-self.max_length - 1 :], len(ending)) for context, ending in pairs]
        return [(sum(score.logprobs), all(score.is_greedy)) for score in self.llm._score_endings(cut, self._adapter)]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def _generation(self, context: str, given: dict[str, Any]) -> tuple[list[int], Sampling, list[str]]:
        options: dict[str, Any] = dict(normalize_gen_kwargs(given))
        until, count = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if not options.pop("do_sample"):
            options["temperature"] = 0
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if count >= self.max_length:
            raise InvalidArgument(
                f"the task asks for {count} new tokens, but max_context is {self.max_length}; raise it"
            )
        # A completion's text leaves out special tokens, so a stop that spells one must be given by its id.
        special = [token for token in self._text.special_ids if self._text.decode([token]) in until]
        check_names(Sampling, options)
        options.update(max_tokens=count, stop=until, stop_token_ids=[self._eos, *special], adapter=self._adapter)
        return (
            (self.tok_encode(context) or [self.prefix_token_id])[count - self.max_length :],
            Sampling(**options),
            until,
        )

    def _in_batches(self, kind: str, run: Callable[[Any], list], work: list, keys: list) -> Iterator[Any]:
        with progress("Evaluating", len(work)) as advance:
            for start in range(0, len(work), _BATCH):
                for key, result in zip(keys[start : start + _BATCH], run(work[start : start + _BATCH]), strict=True):
                    self.cache_hook.add_partial(kind, key, result)
                    advance(1)
                    yield result


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
