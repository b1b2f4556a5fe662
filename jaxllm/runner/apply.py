"""The model as a pure function of its weights, its input and an adapter, which users differentiate."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.base.arrays import to_host
from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import AXES, STAGE
from jaxllm.base.sizes import format_size
from jaxllm.kernels.interface import Matrix
from jaxllm.mesh.devices import free_memory
from jaxllm.mesh.hosts import all_hosts
from jaxllm.mesh.rules import partition_spec
from jaxllm.runner.gradient import Sweep, after
from jaxllm.runner.network import Network
from jaxllm.runner.program import own_settings, specs_of
from jaxllm.runner.trainable import Floats, Weights, rounded
from jaxllm.weights import lowrank
from jaxllm.weights.factors import match_factors
from jaxllm.weights.named import Named, arrangements
from jaxllm.weights.params import Params

_COPIES = 3  # in float32, that a gradient of all parameters needs at the least: the values, its stacks, and itself
_QUANTIZED = (
    "the weights are quantized; train an adapter, or load the original model with dtype='float32' and no quantize"
)


class PureModel:
    """Its `params` are float32 tensors by name or, if frozen, the engine's own. Every process makes one."""

    def __init__(self, network: Network, params: Params, max_context: int, frozen: bool | None) -> None:
        if len(held := network.plan.held) < network.plan.depth:
            raise InvalidArgument(
                f"differentiable() needs the whole model, but layers is {held.start}:{held.stop}; use backward()"
            )
        why_frozen = _why_frozen(network, params, frozen)
        self._network, self._max_context, self._why_frozen = replace(network, loader=None), max_context, why_frozen
        self._frozen_specs = specs_of(params) if why_frozen else {}
        self._arrangements = {} if why_frozen else arrangements(network.model, network.plan, network.mesh)
        self._formats = {
            path: p.layout.format for path, p in params.items() if isinstance(p, Matrix) and not why_frozen
        }
        self._shapes = {name: shape for each in self._arrangements.values() for name, shape in each.shapes.items()}
        self._compiled = jax.jit(self._apply)

    def params(self, held: Params) -> Params | Named:
        """What `apply` takes, from what the engine holds."""
        if self._why_frozen:
            return held
        network = self._network

        def unpack(weight: Matrix | jax.Array) -> jax.Array:
            if not isinstance(weight, Matrix):
                return weight
            rows, slots = jnp.arange(weight.layout.rows), jnp.arange(len(weight.parts[0]))
            return lax.map(lambda slot: network.kernels.take(weight, slot, rows), slots)

        unpacked = self._mapped(
            lambda held: {p: unpack(w) for p, w in held.items()}, (specs_of(held),), self._specs(held)
        )

        @partial(jax.jit, compiler_options=network.links.differentiable().compiler_options)
        def to_whole(held: Params) -> dict[str, jax.Array]:
            return {path: self._arrangements[path].to_whole(stack) for path, stack in unpacked(held).items()}

        with jax.set_mesh(network.mesh), own_settings():
            whole, named = jax.block_until_ready(to_whole(held)), Named()
            for path, arrangement in self._arrangements.items():
                named |= jax.block_until_ready(arrangement.to_named(whole.pop(path)))
        return named

    def apply(self, params: Any, embeddings: Any, adapter: Mapping[str, Any] | None = None) -> jax.Array:
        """Token ids [batch, tokens], or embeddings [batch, tokens, width] -> float32 logits [batch, tokens, vocab]."""
        mesh, context = self._network.mesh, jax.sharding.get_abstract_mesh()
        if not context.empty and context.axis_names != mesh.axis_names:
            raise InvalidArgument(f"jax.set_mesh names a mesh with the axes {context.axis_names}; give it apply.mesh")
        placed = None if isinstance(embeddings, jax.core.Tracer) else getattr(embeddings, "sharding", None)
        if getattr(placed, "mesh", mesh) != mesh or isinstance(embeddings, list | tuple):
            embeddings = to_host(embeddings, "the input of apply")
        self._check_input(embeddings)
        self._check_params(params)
        if adapter is not None:
            match_factors(self._network.model, adapter)
        return self._compiled(dict(params), embeddings, None if adapter is None else dict(adapter))

    def _apply(self, params: Any, x: jax.Array, adapter: Mapping[str, Any] | None) -> jax.Array:
        with own_settings():
            floats = {path: each.to_stack(params) for path, each in self._arrangements.items()}
            floats |= {} if adapter is None else self._adapter_stacks(adapter)
            x = x.astype(jnp.int32 if x.ndim == 2 else jnp.float32)
            return self._with_gradient()(params if self._why_frozen else {}, floats, x)

    def _adapter_stacks(self, arrays: Mapping[str, Any]) -> Floats:
        """Only of the parameters that it changes."""
        model = self._network.model
        whole = NamedSharding(self._network.mesh, PartitionSpec())  # so that a gradient is placed like a new adapter
        factors = match_factors(model, lax.with_sharding_constraint(arrays, whole))
        rank = max((len(a) for a, _ in factors.values()), default=1)
        stacks: dict[str, Any] = lowrank.arrange(model, self._network.plan, factors, rank, jnp)
        return {name: replace(stack, ranks=None) for name, stack in stacks.items() if stack.ranks.any()}

    def _with_gradient(self) -> Callable[[Params, Floats, jax.Array], jax.Array]:
        """(the frozen weights, the floats, x) -> logits. Rounding the floats passes their gradient on unchanged."""
        whole, by_stage = PartitionSpec(), PartitionSpec(STAGE)

        def keeping(frozen: Params, floats: Floats, x: jax.Array) -> tuple[jax.Array, tuple]:
            floats = floats | {path: rounded(floats[path], format) for path, format in self._formats.items()}
            specs = self._frozen_specs, self._specs(floats), whole
            logits, *kept = self._mapped(self._forward, specs, (whole, by_stage, by_stage))(frozen, floats, x)
            return logits, (frozen, floats, x, *kept)

        def noting(frozen: Params, floats: Floats, x: Any) -> tuple[jax.Array, tuple]:
            """Each array comes with whether its gradient is wanted."""
            if _perturbed(frozen):
                raise InvalidArgument(f"params are frozen, and have no gradient: {self._why_frozen}", param="params")
            logits, kept = keeping(*custom_vjp_primal_tree_values((frozen, floats, x)))
            return logits, (kept, dict.fromkeys(key for key, stack in floats.items() if _perturbed(stack)))

        def pull_back(noted: tuple, grad: jax.Array) -> tuple:
            kept, wanted = noted
            specs = self._specs(kept[1])
            given = self._frozen_specs, specs, whole, by_stage, by_stage, whole
            results = {key: specs[key] for key in wanted}, whole
            floats, x = self._mapped(lambda *arrays: self._backward(results[0], *arrays), given, results)(*kept, grad)
            return None, {key: floats.get(key) for key in specs}, x

        logits = jax.custom_vjp(lambda *arguments: keeping(*arguments)[0])
        logits.defvjp(noting, pull_back, symbolic_zeros=True)
        return logits

    def _forward(self, frozen: Params, floats: Floats, x: jax.Array) -> tuple[jax.Array, ...]:
        sweep = self._sweep(Weights(self._network, frozen, floats), after(x, floats))
        y, inputs = sweep.forward()
        logits = sweep.logits(y)
        return logits.reshape(*x.shape[:2], -1), after(y, logits), inputs

    def _backward(
        self, wanted: dict[str, Any], frozen: Params, floats: Floats, x: jax.Array, *rest: jax.Array
    ) -> tuple:
        """`wanted` has the PartitionSpec of each gradient."""
        (y, inputs, grad), sweep = rest, self._sweep(Weights(self._network, frozen, floats, wanted), x)
        share, of_head = sweep.before_head(y, after(grad, y).reshape(len(y), -1))
        of_x, shares = sweep.backward(inputs, share, of_head)
        of_x = None if of_x is None else of_x[:, : x.shape[2]].reshape(x.shape)
        return jax.tree.map(_summed, shares, wanted), of_x

    def _sweep(self, weights: Weights, x: jax.Array) -> Sweep:
        network, length = self._network, x.shape[1]
        flat = x.ravel() if x.ndim == 2 else network.widen(x.reshape(-1, x.shape[2]))
        return Sweep(weights, flat, length, length, (0, network.model.config.num_hidden_layers))

    def _mapped(self, function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        options = {"mesh": self._network.mesh, "in_specs": in_specs, "out_specs": out_specs}
        return own_settings()(jax.shard_map(function, check_vma=False, **options))

    def _specs(self, keys: Collection[str]) -> dict[str, Any]:
        model, plan = self._network.model, self._network.plan
        specs = {path: partition_spec(*each.axes, rules=plan.rules) for path, each in model.declarations().items()}
        for name, stack in lowrank.abstract_stacks(model, plan, self._network.mesh, 1, 1, np.float32).items():
            specs[name] = replace(specs_of(stack), ranks=None)
        return {key: specs[key] for key in keys}

    def _check_input(self, x: Any) -> None:
        config = self._network.model.config
        if not isinstance(x, jax.Array | np.ndarray):
            raise refuse("the input of apply", "a JAX or NumPy array of token ids or embeddings", x)
        ids = x.ndim == 2 and jnp.issubdtype(x.dtype, jnp.integer)
        if not x.size or not (
            ids or (x.shape[2:] == (config.embedding_size,) and jnp.issubdtype(x.dtype, jnp.floating))
        ):
            raise InvalidArgument(
                f"apply takes integer token ids [batch, tokens] or float embeddings [batch, tokens, "
                f"{config.embedding_size}], got {x.dtype.name} {list(x.shape)}"
            )
        if x.shape[1] > self._max_context:
            raise InvalidArgument(
                f"the input has {x.shape[1]} tokens, but max_context is {self._max_context}; "
                "shorten it or raise max_context"
            )
        if ids and isinstance(x, np.ndarray) and len(wrong := x[(x < 0) | (x >= config.vocab_size)]):
            raise InvalidArgument(f"token ids must be from 0 to {config.vocab_size - 1}, got {wrong[0]}; pad with 0")

    def _check_params(self, params: Any) -> None:
        names = self._frozen_specs or self._shapes
        if not isinstance(params, Mapping):
            raise refuse("params", "the mapping that came with this apply from differentiable()", params)
        if extra := [str(name) for name in params if name not in names]:
            close = difflib.get_close_matches(extra[0][:200], names, n=1, cutoff=0)[0]
            raise InvalidArgument(f"params has {extra[0]:.200}, which this apply does not take; the nearest is {close}")
        if missing := [name for name in names if name not in params]:
            raise InvalidArgument(f"params lacks {missing[0]}; give all of them, as in `params | changed`")
        for name, wanted in self._shapes.items():
            if (shape := np.shape(params[name])) != wanted.shape:
                raise InvalidArgument(f"{name} has the shape {list(shape)}, but the model needs {list(wanted.shape)}")


def _why_frozen(network: Network, params: Params, frozen: bool | None) -> str | None:
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Matrix))
    if any(isinstance(leaf, Matrix) and leaf.layout.format.quantized for leaf in leaves):
        if frozen is False:
            raise InvalidArgument(f"frozen is False, but {_QUANTIZED}", param="frozen")
        return _QUANTIZED
    if frozen is not None:
        return "call differentiable() without frozen=True" if frozen else None
    shapes = [s for a in arrangements(network.model, network.plan, network.mesh).values() for s in a.shapes.values()]
    needed = _COPIES * 4 * sum(math.prod(shape.sharding.shard_shape(shape.shape)) for shape in shapes)
    if needed <= (free := min(all_hosts(network.mesh).gather(free_memory(network.mesh)))):
        return None
    return (
        f"theirs needs {format_size(needed)} on each device, and {format_size(free)} is free; "
        "use more devices, train an adapter, or insist with differentiable(frozen=False)"
    )


def _perturbed(arrays: Any) -> bool:
    return any(leaf.perturbed for leaf in jax.tree.leaves(arrays))


def _summed(share: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Over the devices that hold the same part."""
    return lax.psum(share, tuple(axis for axis in AXES if axis not in jax.tree.leaves(tuple(spec))))
