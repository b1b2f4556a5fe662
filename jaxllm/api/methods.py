"""The methods that LLM and Client share, with their argument checks and array conventions."""

import abc
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np

from jaxllm.api.lockstep import collective
from jaxllm.api.prompts import answers_each, samplings, split_conversations, split_prompts
from jaxllm.base.adapter_options import optional_adapter
from jaxllm.base.arrays import split_arrays
from jaxllm.base.declare import boolean, one_of, real, refuse
from jaxllm.base.errors import Aborted, InvalidArgument
from jaxllm.base.progress import Advance, call_progress, no_progress
from jaxllm.engine.embedding import POOLINGS
from jaxllm.engine.intake import Ask, Messages, Prompt, TemplateKwargs
from jaxllm.engine.outputs import Chunk, Completion
from jaxllm.engine.passes import Pass
from jaxllm.engine.sampling import Sampling
from jaxllm.text.tools import Tools, read_tools

Samplings = Sampling | Sequence[Sampling] | None
ToolList = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
Run = Callable[[Sequence[Pass]], list[list[np.ndarray]]]  # a list of arrays for each pass

SESSION_TIMEOUT, SESSION_IDLE_TIMEOUT = 60.0, 600.0
session_seconds = real(0.001, 86400)
_HEAD_ROWS = 128  # in one pass, so that the logits of any vocabulary fit in a message


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Methods(Closing):
    """The `**options` of the methods are the fields of `Sampling`.

    Where a method takes a sequence of ids [tokens] or hidden states [tokens, width], it also takes a batch, or a list
    of uneven ones. Hidden states come back in the kind of array, dtype and placement passed; ids give float32 NumPy.
    """

    @collective
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        sampling: Samplings = None,
        n: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """Continue a text or a list of token ids, and return a Completion. A list of prompts gives a list.

        With `n`, each prompt gives a list of so many. `progress` switches the bar that a long call shows on a terminal.
        """
        return self._answer(*split_prompts(prompt), sampling, options, n, progress)

    @collective
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        sampling: Samplings = None,
        template_kwargs: TemplateKwargs = None,
        tools: ToolList = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        n: int | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """Answer a conversation, and return a Completion. A list of conversations gives a list.

        The arguments about tools have OpenAI's shapes. `n` and `progress` are as in `generate`.
        """
        offered = read_tools(tools, tool_choice, parallel_tool_calls)
        return self._answer(*split_conversations(messages), sampling, options, n, progress, template_kwargs, offered)

    @collective
    def stream(
        self,
        prompt: Prompt | Messages,
        *,
        sampling: Sampling | None = None,
        template_kwargs: TemplateKwargs = None,
        tools: ToolList = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        **options: Any,
    ) -> Generator[Chunk, None, None]:
        """Yield the answer to one prompt or conversation in pieces. Closing the iterator cancels the request."""
        offered = read_tools(tools, tool_choice, parallel_tool_calls)
        return self._stream(Ask([prompt], samplings(1, sampling, options)[0], template_kwargs, offered))

    def tokenize(
        self,
        text: str | Messages,
        add_special_tokens: bool = True,
        *,
        template_kwargs: TemplateKwargs = None,
        tools: ToolList = None,
        adapter: str | None = None,
    ) -> list[int]:
        """The ids of a text, or of a conversation as `chat` would send it."""
        return self._tokenize(text, add_special_tokens, template_kwargs, read_tools(tools), optional_adapter(adapter))

    @collective
    def embeddings(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        pooling: str | None = None,
        normalize: bool = True,
        adapter: str | None = None,
        progress: bool | None = None,
    ) -> np.ndarray:
        """float32 [texts, hidden], or [hidden] for one text: the final hidden states, pooled, with a length of 1.

        `pooling` is "mean", "weighted_mean" or "last". By default it is the model's own, or else "mean".
        """
        prompts, many = split_prompts(texts)
        pooling = None if pooling is None else one_of(*POOLINGS)("pooling", pooling)
        with call_progress("Embedding", len(prompts), progress) as advance:
            vectors = self._embed(prompts, pooling, boolean("normalize", normalize), optional_adapter(adapter), advance)
        return np.stack(vectors) if many else vectors[0]

    @collective
    def logits(self, token_ids: Any, *, adapter: str | None = None) -> Any:
        """float32 [tokens, vocab]."""
        return self.head(_forward(self._run, token_ids, None, False, adapter, ids=True))

    @collective
    def embed(self, token_ids: Any) -> Any:
        """The input embeddings [tokens, width]: what layer 0 takes in place of the ids."""
        return _forward(self._run, token_ids, range(0), False, None, ids=True)

    @collective
    def forward(
        self, x: Any, layers: range | None = None, all_layers: bool = False, *, adapter: str | None = None
    ) -> Any:
        """Run ids (from layer 0) or hidden states through a range of layers. The final norm is not applied.

        `all_layers` stacks the input and each layer's output along a new first axis.
        """
        return _forward(self._run, x, layers, all_layers, adapter)

    @collective
    def backward(self, x: Any, grad: Any, layers: range | None = None, *, adapter: str | None = None) -> Any:
        """The gradient with respect to hidden states x, given `grad`, that with respect to `forward(x, layers)`."""
        layers, (inputs, many) = _layers(layers), split_arrays(x, "x")
        xs, grads = (
            [s for one in arrays for s in one.sequences()] for arrays in (inputs, split_arrays(grad, "grad")[0])
        )
        if len(xs) != len(grads):
            raise InvalidArgument(f"x has {len(xs)} sequences, but grad has {len(grads)}; give one for each")
        pairs, adapter = zip(xs, grads, strict=True), optional_adapter(adapter)
        results = iter(self._run([Pass(x, layers, grad=grad, adapter=adapter) for x, grad in pairs]))
        gradients = [one.like(one.join(results)[0]) for one in inputs]
        return gradients if many else gradients[0]

    @collective
    def head(self, hidden: Any) -> Any:
        """The final norm and the output projection: hidden states [..., width] -> float32 logits [..., vocab]."""
        inputs, many = split_arrays(hidden, "hidden")
        tables = [one.values.reshape(-1, *one.values.shape[-1:]) for one in inputs]
        pieces = [np.split(table, range(_HEAD_ROWS, len(table), _HEAD_ROWS)) for table in tables]
        results = iter(self._run([Pass(piece, head=True) for own in pieces for piece in own]))
        logits = []
        for one, own in zip(inputs, pieces, strict=True):
            table = np.concatenate([result[0] for result in islice(results, len(own))])
            logits.append(one.like(table.reshape(*one.values.shape[:-1], -1), np.float32))
        return logits if many else logits[0]

    @collective
    def session(
        self,
        layers: range | None = None,
        *,
        timeout: float = SESSION_TIMEOUT,
        idle_timeout: float = SESSION_IDLE_TIMEOUT,
        adapter: str | None = None,
    ) -> "Session":
        """`forward` for one sequence, with its KV cache kept between calls. `layers` is the default of those calls.

        A call waits up to `timeout` seconds for its turn and its pages. After `idle_timeout` with none, they are freed.
        """
        seconds = session_seconds("timeout", timeout), session_seconds("idle_timeout", idle_timeout)
        return Session(
            _layers(layers), optional_adapter(adapter), *self._open_session(*seconds), getattr(self, "_engine", None)
        )

    def _answer(
        self,
        prompts: list[Any],
        many: bool,
        sampling: Samplings,
        options: dict[str, Any],
        n: int | None,
        progress: bool | None,
        template_kwargs: TemplateKwargs = None,
        tools: Tools | None = None,
    ) -> Any:
        each = answers_each(n)
        pairs = zip(prompts, samplings(len(prompts), sampling, options, each), strict=True)
        asks = [Ask([prompt], own, template_kwargs, tools, each) for prompt, own in pairs]
        with call_progress("Generating", len(asks) * each, progress) as advance:
            completions = self._complete(asks, advance)
        answers: list[Any] = (
            completions if n is None else [completions[i * each : (i + 1) * each] for i in range(len(asks))]
        )
        return answers if many else answers[0]

    @abc.abstractmethod
    def _complete(self, asks: Sequence[Ask], advance: Advance = no_progress) -> list[Completion]: ...

    @abc.abstractmethod
    def _stream(self, ask: Ask) -> Generator[Chunk, None, None]: ...

    @abc.abstractmethod
    def _tokenize(
        self, text: Any, special: bool, template_kwargs: TemplateKwargs, tools: Tools | None, adapter: str | None
    ) -> list[int]: ...

    @abc.abstractmethod
    def _embed(
        self, prompts: list[Any], pooling: str | None, normalize: bool, adapter: str | None, advance: Advance
    ) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]: ...

    @abc.abstractmethod
    def _open_session(
        self, timeout: float, idle_timeout: float
    ) -> tuple[Callable[[Pass], list[np.ndarray]], Callable[[], None]]:
        """A function that runs a pass in a new session, and one that closes it."""


class Session(Closing):
    """A sequence whose KV cache stays on the devices. Each layer counts its own tokens."""

    def __init__(
        self,
        layers: range | None,
        adapter: str | None,
        run: Callable[[Pass], list[np.ndarray]],
        close: Callable[[], None],
        engine: object,
    ) -> None:
        self._layers, self._adapter, self._run_one, self._engine = layers, adapter, run, engine
        self._close = weakref.finalize(self, close)
        self._turn = threading.Lock()

    @collective
    def forward(self, x: Any, layers: range | None = None, all_layers: bool = False) -> Any:
        """Run the sequence's next tokens through the layers, and return the hidden states of those tokens."""
        return _forward(self._run, x, self._layers if layers is None else layers, all_layers, self._adapter)

    def close(self) -> None:
        self._close()

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        if len(passes) > 1:
            raise InvalidArgument(f"x has {len(passes)} sequences, but a session holds one; open a session for each")
        with self._turn:
            if not self._close.alive:
                raise Aborted("the session is closed")
            return [self._run_one(passes[0])]


def _forward(run: Run, x: Any, layers: Any, all_layers: bool, adapter: str | None, ids: bool = False) -> Any:
    layers, all_layers = _layers(layers), boolean("all_layers", all_layers)
    inputs, many = split_arrays(x, "token_ids" if ids else "x")
    if ids and any(one.values.dtype.kind not in "iu" for one in inputs):
        raise refuse("token_ids", "a list of integer token ids", x)
    sequences, adapter = [sequence for one in inputs for sequence in one.sequences()], optional_adapter(adapter)
    results = iter(run([Pass(sequence, layers, all_layers, adapter=adapter) for sequence in sequences]))
    outputs = []
    for one in inputs:
        states = one.join(results)
        if states[0].shape != states[-1].shape:  # a model whose embeddings are narrower than its layers
            outputs.append([one.like(state) for state in states])
        else:
            outputs.append(one.like(np.stack(states) if all_layers else states[0]))
    return outputs if many else outputs[0]


def _layers(layers: Any) -> range | None:
    if layers is None or (
        isinstance(layers, range) and layers.step == 1 and max(map(abs, (layers.start, layers.stop))) < 2**31
    ):
        return layers
    raise refuse("layers", "a range of consecutive layers, such as range(0, 4)", layers)
