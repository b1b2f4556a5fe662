"""The methods of LLM that train a model, and put new weights into it."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxllm.api.lockstep import collective
from jaxllm.engine.engine import Engine

if TYPE_CHECKING:
    import jax


class Training(abc.ABC):
    @property
    @abc.abstractmethod
    def _engines(self) -> list[Engine]:
        """One for each replica."""

    @collective
    def differentiable(self) -> tuple[Callable[[Any, Any], "jax.Array"], Any]:
        """`apply` and `params`, where `apply(params, embeddings [batch, tokens, width])` gives float32 logits.

        It is pure, and works under `jax.jit` and `jax.grad`. The weights are frozen: only embeddings get a gradient,
        and asking for that of `params` is an error.
        """
        from jaxllm.runner.gradient import differentiable

        engine = self._engines[0]
        runner: Any = engine.runner
        network, params = engine.between_steps(lambda: (runner.network, runner.params)).result()
        return differentiable(network, params, engine.intake.max_context), dict(params)

    @collective
    def load_weights(self, tensors: Mapping[str, Any]) -> None:
        """Replace some or all of the weights with arrays, in any sharding, under their Hugging Face names.

        Nothing is compiled, and the prefix cache is emptied. After an error the weights are as they were.
        """
        from jaxllm.weights.replace import replace_weights

        def swap(engine: Engine) -> None:
            runner: Any = engine.runner
            runner.yield_to_xla()
            loader, runner.params = replace_weights(runner.network.loader, runner.params, tensors)
            runner.network = replace(runner.network, loader=loader)
            engine.forget_prefixes()

        for engine in self._engines:
            engine.between_steps(partial(swap, engine)).result()
