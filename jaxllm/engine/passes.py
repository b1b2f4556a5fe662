"""Requests for hidden states, logits and gradients. Their sinks get one list of float32 arrays."""

from dataclasses import dataclass, replace

import numpy as np

from jaxllm.base.errors import InvalidArgument, JaxllmError, OutOfMemory
from jaxllm.engine.batch import Kind, MicroBatch
from jaxllm.engine.intake import Intake
from jaxllm.engine.request import Pinned, Request, not_finite
from jaxllm.engine.step import Compiled, Output

MAX_BACKWARD_TOKENS = 4096  # a backward pass is one step, and holds the input of every layer


class Forward(Request):
    """Runs ids [n] or hidden states [n, width] through a range of layers.

    With `all_layers` it runs them one at a time, and keeps its input and each output.
    With `pinned`, the input continues that session's sequence, one request at a time.
    """

    def __init__(
        self, x: np.ndarray, layers: range, output: Output, pinned: Pinned | None = None, all_layers: bool = False
    ) -> None:
        self._ranges, self._results = [layers], list[np.ndarray]()
        if all_layers:  # an empty range gives its input back, or embeds it
            self._ranges = [layers[:0], *(range(layer, layer + 1) for layer in layers)]
        first = self._ranges[0]
        super().__init__(Kind(first.start, first.stop, output, hidden_input=x.ndim == 2))
        self.uses_pages = bool(layers)
        self._x, self._layers = x, layers
        self._error: JaxllmError | None = None
        self._offset = pinned.seen[layers.start] if pinned and layers else 0
        self.pinned = pinned
        if pinned:
            pinned.length = self._offset

    def schedulable(self, runs_ahead: bool) -> int:
        return self._offset + len(self._x)

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        x = self._x[self.scheduled - self._offset : stop - self._offset]
        if self.kind.hidden_input:
            batch.add(self, stop, tokens=[0] * len(x), hidden=x)
        else:
            batch.add(self, stop, tokens=x)

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        if start == self._offset:
            self._result = np.empty((len(self._x), output.shape[1]), np.float32)
        self._result[start - self._offset : stop - self._offset] = output
        computed = "logits" if self.kind.output == Output.LOGITS else "hidden states" if self._layers else None
        if computed and not self._error and (token := _first_not_finite(output)) is not None:
            self._error = not_finite(computed, start + token)
        if stop < self.schedulable(False):
            return
        if self._error:
            self.done = True  # only now, with no step in flight, so that a session stays as it was
            return self.sink(self._error)
        self._results.append(self._result)
        if len(self._results) < len(self._ranges):
            following = self._ranges[len(self._results)]
            self.kind = Kind(following.start, following.stop, self.kind.output, hidden_input=True)
            self._x, self.scheduled = self._result, self._offset
            return
        self.done = True
        if self.pinned:
            self.pinned.seen.update(dict.fromkeys(self._layers, len(self._x)))
        self.sink(self._results)


class Backward(Request):
    """The gradient of x, given that of the layers' output. It cannot be cut, so it is scheduled as one position.

    Its program takes seconds to compile, and few users need one. So it first has the runner compile in the background,
    and asks again at each of the engine's sweeps, while the other requests go on.
    """

    uses_pages = False

    def __init__(self, x: np.ndarray, grad: np.ndarray, layers: range) -> None:
        super().__init__(Kind(layers.start, layers.stop, Output.COMPILED, hidden_input=True))
        self._both = np.concatenate([x, grad], axis=1)

    def stop_asking(self) -> None:
        """Run at the next step, which compiles if it must."""
        self.kind, self.scheduled = replace(self.kind, output=Output.GRADIENT), 0

    def schedulable(self, runs_ahead: bool) -> int:
        return 1

    def add_to(self, batch: MicroBatch, stop: int) -> None:
        hidden = self._both if self.kind.output == Output.GRADIENT else ()
        batch.add(self, stop, tokens=[0] * len(self._both), hidden=hidden)

    def receive(self, start: int, stop: int, output: np.ndarray) -> None:
        if self.kind.output == Output.GRADIENT:
            if (token := _first_not_finite(output)) is not None:
                raise not_finite("gradients", token)
            self.done = True
            self.sink([output.copy()])
        elif output[0] == Compiled.FAILED:
            raise JaxllmError(f"a backward pass of {len(self._both)} tokens did not compile; the log has the reason")
        elif output[0] == Compiled.TOO_LARGE:
            raise OutOfMemory(
                f"a backward pass of {len(self._both)} tokens does not fit beside the KV pool; "
                "shorten it, or lower kv_cache_tokens"
            )
        elif output[0] == Compiled.READY:
            self.stop_asking()
        else:
            self.scheduled, self.resting = 0, True


@dataclass(frozen=True)
class Pass:
    """What a user asks of one sequence, in a script or over the network, before it is checked against the model."""

    x: np.ndarray  # integer ids [n], or float hidden states [n, width]
    layers: range | None = None  # None is all that the engine holds
    all_layers: bool = False
    head: bool = False  # x is the last layer's output, and its logits are wanted
    grad: np.ndarray | None = None  # of the layers' output, if the gradient of x is wanted
    adapter: str | None = None

    def request(self, intake: Intake, pinned: Pinned | None = None) -> Request:
        request, kept = self._request(intake, pinned), pinned.adapters if pinned else {}
        if self.adapter is not None and (adapter := kept.get(self.adapter) or intake.adapters.find(self.adapter)):
            request.adapter = kept[self.adapter] = adapter
        return request

    def _request(self, intake: Intake, pinned: Pinned | None) -> Request:
        config, count = intake.config, intake.config.num_hidden_layers
        if self.head:
            if intake.held.stop < count:
                raise intake.not_held(f"the head comes with layer {count - 1}")
            hidden = _hidden(self.x, "hidden", config.hidden_size)
            return Forward(hidden, range(count, count), Output.LOGITS)
        layers = intake.held if self.layers is None else check_range(self.layers, count)
        if layers.start < intake.held.start or layers.stop > intake.held.stop:
            raise intake.not_held(f"layers is {layers}", "layers")
        if self.x.ndim == 1 and self.x.dtype.kind in "iu" and self.grad is None:
            if intake.held.start:
                raise intake.not_held("token ids enter at layer 0")
            if layers.start:
                raise InvalidArgument(
                    f"token ids enter at layer 0, but layers is {layers}; pass hidden states, or start the range at 0"
                )
            x = np.array(intake.token_ids(self.x, "x"), np.int32)
        else:
            x = _hidden(self.x, "x", config.width_at(layers.start))
        if layers or not len(x):
            intake.check_length(len(x), "x")
        if self.grad is not None:
            return _backward(x, _hidden(self.grad, "grad", config.width_at(layers.stop)), layers)
        if pinned and layers:
            _check_session(intake, pinned, layers, len(x))
        return Forward(x, layers, Output.HIDDEN, pinned, self.all_layers)


def check_range(layers: range, count: int) -> range:
    if not 0 <= layers.start <= layers.stop <= count:
        raise InvalidArgument(
            f"layers is {layers}, but the model has {count} layers; give range(a, b) with 0 <= a <= b <= {count}"
        )
    return layers


def _hidden(x: np.ndarray, name: str, width: int) -> np.ndarray:
    if x.shape[1:] != (width,) or not len(x) or x.dtype.kind in "iu":
        hint = "; embed() turns token ids into hidden states" if x.dtype.kind in "iu" else ""
        raise InvalidArgument(
            f"{name} must be floats of the shape [tokens, {width}], got {x.dtype.name} {list(x.shape)}{hint}"
        )
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if (token := _first_not_finite(x)) is not None:
        raise InvalidArgument(f"{name} has NaN or infinity at token {token}; pass finite values", param=name)
    return x


def _first_not_finite(x: np.ndarray) -> int | None:
    finite = np.isfinite(x).all(axis=1)
    return None if finite.all() else int(finite.argmin())


def _backward(x: np.ndarray, grad: np.ndarray, layers: range) -> Backward:
    if len(grad) != len(x):
        raise InvalidArgument(f"x has {len(x)} tokens, but grad has {len(grad)}; give a row of grad for each token")
    if len(x) > MAX_BACKWARD_TOKENS:
        raise InvalidArgument(
            f"x has {len(x)} tokens, but backward takes at most {MAX_BACKWARD_TOKENS}; "
            "shorten it, or use LLM.differentiable()"
        )
    return Backward(x, grad, layers)


def _check_session(intake: Intake, pinned: Pinned, layers: range, tokens: int) -> None:
    seen = pinned.seen[layers.start]
    for layer in layers:
        if pinned.seen[layer] != seen:
            raise InvalidArgument(
                f"in this session layer {layers.start} has run {seen} tokens and layer {layer} has run "
                f"{pinned.seen[layer]}; the layers of one call must be level, so run those that are behind first"
            )
    intake.check_length(seen + tokens, "with x, the session")
