"""The methods of LLM that train a model, and put new weights into it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from jaxllm.api.lockstep import collective
from jaxllm.base.declare import boolean
from jaxllm.base.exhaustion import lower, naming_exhaustion
from jaxllm.engine.engine import Engine

if TYPE_CHECKING:
    import jax


class Training(abc.ABC):
    @property
    @abc.abstractmethod
    def _engines(self) -> list[Engine]:
        """One for each replica."""

    @collective
    def differentiable(self, frozen: bool | None = None) -> tuple[Callable[..., "jax.Array"], Any]:
        """`apply` and `params`, where `apply(params, x, adapter=None)` gives float32 logits [batch, tokens, vocab].

        x is token ids [batch, tokens], or embeddings. `apply` is pure, and works under `jax.jit` and `jax.grad`.
        It runs on `apply.mesh`, which is that of one replica.
        `params` are float32 copies of the weights by their Hugging Face names, as `load_weights` takes them. If
        `frozen`, they are the engine's own arrays, and have no gradient. That is the default only where the weights
        are quantized, or too large to train.
        """
        import jax

        from jaxllm.runner.apply import PureModel

        frozen, engine = None if frozen is None else boolean("frozen", frozen), self._engines[0]

        def current() -> tuple[Any, dict[str, Any]]:
            runner: Any = engine.runner
            runner.yield_to_xla()
            return runner.network, dict(runner.params)

        network, held = engine.between_steps(current).result()
        model = PureModel(network, held, engine.intake.max_context, frozen)
        apply = wraps(model.apply)(partial(model.apply))
        vars(apply)["mesh"] = network.mesh
        ways = ["pass frozen=True and train an adapter", *lower({"kv_cache_tokens": engine.runner.limits.kv_tokens})]
        with naming_exhaustion("copying the weights to float32", network.platform, ways):
            return apply, jax.block_until_ready(model.params(held))

    @collective
    def new_adapter(self, rank: int = 8, targets: Sequence[str] | None = None, seed: int = 0) -> dict[str, "jax.Array"]:
        """The arrays of a LoRA adapter that changes nothing yet, by peft's names: each A is random, and each B zero.

        `targets` are the ends of linear layers' names, such as "q_proj". The default is attention's and the MLP's.
        """
        from jaxllm.weights.fresh import fresh_adapter

        runner: Any = self._engines[0].runner
        return fresh_adapter(runner.network.model, runner.network.mesh, rank, targets, seed)

    @collective
    def load_weights(self, tensors: Mapping[str, Any]) -> None:
        """Replace some or all of the weights with arrays, in any sharding, under their Hugging Face names.

        Nothing is compiled, and the prefix cache is emptied. After an InvalidArgument the weights are as they were.
        """
        from jaxllm.weights.replace import WeightsLost, replace_weights

        def swap(engine: Engine) -> None:
            runner: Any = engine.runner
            runner.yield_to_xla()
            try:
                loader = replace_weights(runner.network.loader, runner.params, tensors)
            except WeightsLost as error:
                engine.close(error)
                raise
            runner.network = replace(runner.network, loader=loader)
            engine.forget_prefixes()

        for engine in self._engines:
            engine.between_steps(partial(swap, engine)).result()
