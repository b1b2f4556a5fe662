"""The methods that LLM and Client share, with their argument checks and array conventions."""

import abc
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np

from jaxllm.api.lockstep import collective
from jaxllm.api.prompts import split_conversations, split_prompts
from jaxllm.base.arrays import split_arrays
from jaxllm.base.declare import boolean, real, refuse
from jaxllm.base.errors import Aborted, InvalidArgument
from jaxllm.engine.intake import Messages, Prompt
from jaxllm.engine.passes import Pass
from jaxllm.engine.sampling import Sampling

Samplings = Sampling | Sequence[Sampling] | None
TemplateKwargs = Mapping[str, Any] | None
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
    def generate(self, prompt: Prompt | Sequence[Prompt], *, sampling: Samplings = None, **options: Any) -> Any:
        """Continue a text or a list of token ids, and return a Completion. A list of prompts gives a list."""
        return self._complete(*split_prompts(prompt), sampling, options, None)

    @collective
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        sampling: Samplings = None,
        template_kwargs: TemplateKwargs = None,
        **options: Any,
    ) -> Any:
        """Answer a conversation, and return a Completion. A list of conversations gives a list."""
        return self._complete(*split_conversations(messages), sampling, options, template_kwargs)

    @collective
    def logits(self, token_ids: Any) -> Any:
        """float32 [tokens, vocab]."""
        return self.head(_forward(self._run, token_ids, None, False, ids=True))

    @collective
    def embed(self, token_ids: Any) -> Any:
        """The input embeddings [tokens, width]: what layer 0 takes in place of the ids."""
        return _forward(self._run, token_ids, range(0), False, ids=True)

    @collective
    def forward(self, x: Any, layers: range | None = None, all_layers: bool = False) -> Any:
        """Run ids (from layer 0) or hidden states through a range of layers. The final norm is not applied.

        `all_layers` stacks the input and each layer's output along a new first axis.
        """
        return _forward(self._run, x, layers, all_layers)

    @collective
    def backward(self, x: Any, grad: Any, layers: range | None = None) -> Any:
        """The gradient with respect to hidden states x, given `grad`, that with respect to `forward(x, layers)`."""
        layers, (inputs, many) = _layers(layers), split_arrays(x, "x")
        xs, grads = (
            [s for one in arrays for s in one.sequences()] for arrays in (inputs, split_arrays(grad, "grad")[0])
        )
        if len(xs) != len(grads):
            raise InvalidArgument(f"x has {len(xs)} sequences, but grad has {len(grads)}; give one for each")
        results = iter(self._run([Pass(x, layers, grad=grad) for x, grad in zip(xs, grads, strict=True)]))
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
    ) -> "Session":
        """`forward` for one sequence, with its KV cache kept between calls. `layers` is the default of those calls.

        A call waits up to `timeout` seconds for its turn and its pages. After `idle_timeout` with none, they are freed.
        """
        seconds = session_seconds("timeout", timeout), session_seconds("idle_timeout", idle_timeout)
        return Session(_layers(layers), *self._open_session(*seconds), getattr(self, "_engine", None))

    @abc.abstractmethod
    def _complete(
        self, prompts: list[Any], many: bool, sampling: Samplings, options: dict[str, Any], kwargs: TemplateKwargs
    ) -> Any: ...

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
        self, layers: range | None, run: Callable[[Pass], list[np.ndarray]], close: Callable[[], None], engine: object
    ) -> None:
        self._layers, self._run_one, self._engine = layers, run, engine
        self._close = weakref.finalize(self, close)
        self._turn = threading.Lock()

    @collective
    def forward(self, x: Any, layers: range | None = None, all_layers: bool = False) -> Any:
        """Run the sequence's next tokens through the layers, and return the hidden states of those tokens."""
        return _forward(self._run, x, self._layers if layers is None else layers, all_layers)

    def close(self) -> None:
        self._close()

    def _run(self, passes: Sequence[Pass]) -> list[list[np.ndarray]]:
        if len(passes) > 1:
            raise InvalidArgument(f"x has {len(passes)} sequences, but a session holds one; open a session for each")
        with self._turn:
            if not self._close.alive:
                raise Aborted("the session is closed")
            return [self._run_one(passes[0])]


def _forward(run: Run, x: Any, layers: Any, all_layers: bool, ids: bool = False) -> Any:
    layers, all_layers = _layers(layers), boolean("all_layers", all_layers)
    inputs, many = split_arrays(x, "token_ids" if ids else "x")
    if ids and any(one.values.dtype.kind not in "iu" for one in inputs):
        raise refuse("token_ids", "a list of integer token ids", x)
    results = iter(run([Pass(sequence, layers, all_layers) for one in inputs for sequence in one.sequences()]))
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
