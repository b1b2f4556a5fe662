"""The runner that computes: it keeps the pipeline full, and the weights and KV pages on the devices."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.base.exhaustion import naming_exhaustion
from jaxllm.base.progress import progress
from jaxllm.engine.step import ARRAYS, SAMPLE, Compiled, Description, Factors, Limits, Output, Step
from jaxllm.kernels.native.kernels import native_call
from jaxllm.runner.adapters import abstract_adapters, fill_slot, on_devices
from jaxllm.runner.compile_cache import compile_program
from jaxllm.runner.draft import DraftRunner
from jaxllm.runner.endings import Ending, Sample, Spread, endings
from jaxllm.runner.gradient import trace_backward
from jaxllm.runner.network import Network
from jaxllm.runner.packet import Bucket, as_columns, buckets
from jaxllm.runner.program import (
    HEAD_ROWS,
    Inputs,
    abstract_inputs,
    abstract_state,
    specs_of,
    trace,
    trace_head,
    trace_step,
)
from jaxllm.runner.sampler import needs_ranks
from jaxllm.runner.scratch import Needs, has_room_for, needs_of, ways_out
from jaxllm.weights.load import in_own_memory
from jaxllm.weights.lowrank import Stacks
from jaxllm.weights.params import Params

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Head:
    """A program for what follows the last layer."""

    output: Output


HEADS = {output: Head(output) for output in (Output.LOGITS, Output.FINAL)}
Shape = Bucket | Ending | int | Head  # of a program. An int is a backward pass over so many tokens


class DeviceRunner:
    """What it launches depends only on the order of `submit` and `collect`, so several processes stay in step."""

    def __init__(
        self,
        network: Network,
        params: Params,
        limits: Limits,
        description: Description,
        draft: DraftRunner | None = None,
        untouched: bool = False,
    ) -> None:
        """It can compile, and runs after `make_pool`.

        With `untouched`, which needs the native kernels, the KV pool takes memory only as it is used.
        """
        self.network, self.params, self.limits, self.description = network, params, limits, description
        self.scratch = 0  # the bytes that an accelerator's pool leaves for steps, whether they are compiled yet or not
        self._draft = draft
        self._buckets = buckets(limits, network.width, network.model.config.vocab_size)
        self._programs: dict[Shape, Callable] = {}
        self._blank_inputs: dict[Bucket, dict[str, Any]] = {}
        self._state: Any = None
        self._untouched = untouched
        self._stages: list[Step | None] = [None] * limits.stages  # what each will work on at the next tick
        # While this is a list, each call adds its ledgers, and the step that it finished.
        self.ledgers: list[tuple[jax.Array, Step | None]] | None = None
        self._finished: deque[tuple[Step, jax.Array | np.ndarray]] = deque()
        self._compiler = ThreadPoolExecutor(1, "jaxllm-compiler")
        self._compiling: dict[int, Future[None]] = {}  # backward passes, by their tokens
        self._locks: dict[Shape, threading.Lock] = {}  # so that two threads do not compile one program
        self._adapters: Stacks = {}
        if limits.adapters:
            self.make_room(limits.adapters, limits.adapter_rank)

    def make_pool(self) -> None:
        with jax.set_mesh(self.network.mesh):  # in place of any that the user's script has set
            self._state = _device_zeros(self.network, abstract_state(self.network, self.limits), self._untouched)
        if self._draft:
            self._draft.runner.make_pool()

    def needs(self) -> Needs:
        """Of the programs that are compiled, and of the draft model's. A backward pass is checked by itself."""
        programs = [program for shape, program in self._programs.copy().items() if not isinstance(shape, int)]
        sent = abstract_inputs(self.network, self.limits, self._buckets[-1])._replace(adapters={})
        own = needs_of(programs, abstract_state(self.network, self.limits), sent, self.limits.depth)
        return own + self._draft.runner.needs() if self._draft else own

    def make_room(self, adapters: int, rank: int) -> None:
        """New slots, all empty, with no step in flight. Their size is part of every program."""
        wait(self._compiling.values())
        network, limits = self.network, replace(self.limits, adapters=adapters, adapter_rank=rank)
        stacks, one = (abstract_adapters(network, replace(limits, adapters=count)) for count in (adapters, 1))
        with jax.set_mesh(network.mesh):
            traced = trace(network, fill_slot, (stacks, one, network.everywhere(jnp.int32)), specs_of(stacks), (0,))
            fill = compile_program(traced.lower(), network.mesh)
            self._adapters = _device_zeros(network, stacks, network.kernels.name == "native")
        self.limits, self._compiling, self._fill_slot = limits, {}, fill
        self._programs = {
            shape: program for shape, program in self._programs.items() if isinstance(shape, Head | Ending)
        }

    def compile_all(self, heads: bool = True) -> None:
        """On CPUs another thread may call it, while steps compile what they need first."""
        if self._draft:
            self._draft.runner.compile_all(heads=False)
        with progress("Compiling", len(shapes := self._shapes(heads))) as advance:
            for bucket in shapes:
                self._compile(bucket)
                advance(1)

    def check_kernels(self, heads: bool = True) -> None:
        """A kernel is checked when a program that uses it is first traced."""
        if self._draft:
            self._draft.runner.check_kernels(heads=False)
        with jax.set_mesh(self.network.mesh):
            for shape in self._shapes(heads):
                self._trace(shape)

    def take_weights_in(self) -> None:
        """Replace mapped weights by copies, one at a time. Another thread may call it while steps run."""
        for path in list(self.params):
            self.params[path] = jax.tree.map(in_own_memory, self.params[path])
        if self._draft:
            self._draft.runner.take_weights_in()

    def submit(self, step: Step) -> None:
        with self.network.links.naming_losses(), self._naming_exhaustion():
            self._submit(step)

    def collect(self) -> np.ndarray:
        with self.network.links.naming_losses(), self._naming_exhaustion():
            return self._collect()

    def draft(self, step: Step) -> np.ndarray:
        assert self._draft
        return self._draft(step)

    def load_adapter(self, slot: int, factors: Factors) -> None:
        with self._naming_exhaustion():
            one = on_devices(self.network, factors, self._adapters)
            self._adapters = self._fill_slot(self._adapters, one, np.int32(slot))

    def yield_to_xla(self) -> None:
        """Every process calls it before a program that uses XLA's own collectives, whatever the links."""
        self._settle()
        self.network.links.differentiable().connect()

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)
        if self.network.links.name == "native":  # the other processes may need this one's part of a step in flight
            with contextlib.suppress(jax.errors.JaxRuntimeError, RuntimeError, ValueError):
                self._settle()
        self.network.links.close()
        if self._draft:
            self._draft.runner.close()
        self._finished.clear()
        self._programs.clear()
        self._blank_inputs.clear()
        self.params, self._adapters, self._state = {}, {}, None

    def _naming_exhaustion(self) -> contextlib.AbstractContextManager[None]:
        return naming_exhaustion("in a step", self.network.platform, ways_out(self.limits, self.description))

    def _settle(self) -> None:
        """Only the state keeps calls in order. A program without it might overtake a step on some processes."""
        jax.block_until_ready(self._state)

    def _submit(self, step: Step) -> None:
        if step.output in (Output.GRADIENT, Output.COMPILED):
            while any(self._stages):  # results keep their order, and a backward pass uses every stage twice
                self._finish_oldest()
            tokens = max(1 << (len(step.tokens) - 1).bit_length(), 32)
            result = self._backward(step, tokens) if step.output == Output.GRADIENT else self._compiled(tokens)
            return self._finished.append((step, result))
        # A pipeline moves on only when it must, or is full: a lone micro-batch then runs all its ticks in one call.
        while any(other and other.lane == step.lane for other in self._stages):
            self._finish_oldest()
        if self._stages[0] is not None:
            self._advance(1)
        self._stages[0] = step
        if all(self._stages):
            self._advance(1)

    def _collect(self) -> np.ndarray:
        if not self._finished:
            self._finish_oldest()
        step, array = self._finished.popleft()
        if (next_up := self._stages[0]) and next_up.lane == step.lane and not any(self._stages[1:]):
            self._finish_oldest()  # no other lane has work, so it need not wait for company
        result, config = np.asarray(array), self.network.model.config
        if step.output == Output.SAMPLES:
            return result[: len(step.rows)].view(SAMPLE)[:, 0]
        if step.output == Output.COMPILED:
            return result
        width = config.width_at(step.first_layer if step.output == Output.GRADIENT else step.stop_layer)
        hidden = result[: len(step.tokens), :width]
        return self._through(HEADS[step.output], hidden) if step.output in HEADS else hidden

    def _finish_oldest(self) -> None:
        oldest = max(stage for stage, step in enumerate(self._stages) if step is not None)
        self._advance(self.limits.stages - oldest)

    def _compiled(self, tokens: int) -> np.ndarray:
        if tokens not in self._compiling:
            self._compiling[tokens] = self._compiler.submit(self._compile, tokens)
        state = Compiled.READY if self._compiling[tokens].done() else Compiled.NOT_YET
        if state and (error := self._compiling[tokens].exception()):
            log.error("cannot compile a backward pass of %d tokens", tokens, exc_info=error)
            state = Compiled.FAILED
        elif state and not has_room_for(self._programs[tokens], self.network.mesh):
            state = Compiled.TOO_LARGE
        return np.array([state], np.int32)

    def _backward(self, step: Step, tokens: int) -> jax.Array:
        if tokens in self._compiling:
            self._compiling[tokens].result()  # this process may be behind the one that said it was ready
        shape = jax.ShapeDtypeStruct((tokens, self.network.width), np.float32)
        x, grad = np.split(step.hidden, [self.network.model.config.width_at(step.first_layer)], axis=1)
        numbers = np.array([step.first_layer, step.stop_layer, len(x), step.adapters.sum()], np.int32)
        program = self._program(tokens)
        self.yield_to_xla()
        result = program(self.params, self._adapters, _padded(x, shape), _padded(grad, shape), numbers)
        return result.block_until_ready() if self.network.links.name == "native" else result

    def _advance(self, ticks: int) -> None:
        while ticks > 1 and self.network.branchless:  # each is a call, and nothing waits for them
            self._advance(1)
            ticks -= 1
        steps = self._stages
        tokens = max(len(step.tokens) for step in steps if step is not None)
        bucket = next(bucket for bucket in self._buckets if bucket.tokens >= tokens)
        program = self._program(bucket)
        finishing = steps[-ticks]
        apart = dict(self._blank_inputs[bucket])  # zeros that are on the devices, so most steps send none
        for name, blank in apart.items():
            step = steps[0] if ARRAYS[name].only_for == "first" else finishing
            if step is not None and len(values := getattr(step, name)):
                apart[name] = _padded(as_columns(values), blank)
        later = {name: apart[name] for name in ("adjustments", "masks") if self.network.branchless}
        apart |= {name: self._blank_inputs[bucket][name] for name in later}  # only the ending reads them
        inputs = Inputs(bucket.pack(steps, ticks), apart, self._adapters)
        self._state, samples, hidden, ledgers = program(self.params, self._state, inputs)
        self._stages = [None] * ticks + steps[:-ticks]
        if self.ledgers is not None:
            self.ledgers.append((ledgers, finishing))
        if finishing is not None:
            result = samples if finishing.output == Output.SAMPLES else hidden
            if self.network.branchless:
                result = self._end(finishing, bucket, result, later)
            result = result.addressable_data(0)  # all devices have the same, and one's copy is quicker to fetch
            result.copy_to_host_async()
            self._finished.append((finishing, result))

    def _end(self, step: Step, bucket: Bucket, left: Any, apart: dict[str, Any]) -> jax.Array:
        if step.output == Output.SAMPLES:
            program, others = self._program(Sample(bucket.rows, needs_ranks(step.rows))), [*apart.values()]
        elif self.network.ends_apart:
            program, others = self._program(Spread(bucket.tokens)), [np.int32(len(step.tokens))]
        else:
            return left
        sampled, result = program(self._state.sampled, left, *others)
        self._state = self._state._replace(sampled=sampled)
        return result

    def _through(self, kind: Head, hidden: np.ndarray) -> np.ndarray:
        head, shape = self._program(kind), jax.ShapeDtypeStruct((HEAD_ROWS, hidden.shape[1]), np.float32)
        self._settle()
        pieces = np.split(hidden, range(HEAD_ROWS, len(hidden), HEAD_ROWS))
        return np.concatenate(
            [np.asarray(head(self.params, _padded(x, shape), np.int32(len(x))))[: len(x)] for x in pieces]
        )

    def _shapes(self, heads: bool) -> list[Shape]:
        return [*self._buckets, *endings(self.network, self._buckets), *(HEADS.values() if heads else ())]

    def _program(self, bucket: Shape) -> Callable:
        if bucket not in self._programs:
            with progress("Compiling"):
                self._compile(bucket)
        return self._programs[bucket]

    def _compile(self, bucket: Shape) -> None:
        links = self.network.links.differentiable() if isinstance(bucket, int) else self.network.links
        with self._locks.setdefault(bucket, threading.Lock()), jax.set_mesh(mesh := self.network.mesh):
            if bucket not in self._programs:
                self._programs[bucket] = compile_program(self._trace(bucket).lower(), mesh, links.compiler_options)

    def _trace(self, bucket: Shape) -> jax.stages.Traced:
        if isinstance(bucket, Head):
            return trace_head(self.network, self.params, bucket.output)
        if isinstance(bucket, Ending):
            return bucket.trace(self.network, self.limits, self._buckets)
        if isinstance(bucket, int):
            return trace_backward(self.network, self.params, abstract_adapters(self.network, self.limits), bucket)
        self._blank_inputs[bucket] = _host_zeros(abstract_inputs(self.network, self.limits, bucket).apart)
        return trace_step(self.network, self.params, self.limits, bucket)


def _host_zeros(shapes: Any) -> Any:
    """Small arrays can come from the host, which saves compiling. Donated ones cannot."""
    return jax.tree.map(
        lambda s: jax.make_array_from_callback(s.shape, s.sharding, np.zeros(s.shape, s.dtype).__getitem__), shapes
    )


def _device_zeros(network: Network, shapes: Any, untouched: bool) -> Any:
    def zeros(array: jax.ShapeDtypeStruct) -> jax.Array:
        local = jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
        return native_call("zeros", local)() if untouched else jnp.zeros(local.shape, local.dtype)

    traced = trace(network, lambda: jax.tree.map(zeros, shapes), (), specs_of(shapes))
    return jax.block_until_ready(compile_program(traced.lower(), network.mesh)())  # a failure shows here


def _padded(values: np.ndarray, like: Any) -> np.ndarray:
    padded = np.zeros(like.shape, like.dtype)
    padded[: values.shape[0], : values.shape[1]] = values
    return padded
