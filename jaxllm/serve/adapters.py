"""Callers who add and remove adapters. They may do only what the operator has allowed."""

import logging
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllm.api.rpc.outcomes import Forbidden
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.router import Served
from jaxllm.serve.options import ARRAYS, HUB
from jaxllm.weights.locate import HUB_ID

log = logging.getLogger(__name__)

FLAG = "--allow-adapters-from"
NOT_ALLOWED = "adapter_not_allowed"  # the code of an error


class AdapterUpdates:
    """Its methods read files, so they are for threads."""

    def __init__(self, allowed: Sequence[str], model: str) -> None:
        self._allowed, self._model = allowed, model
        self._roots = [Path(root).expanduser().resolve() for root in allowed if root not in (ARRAYS, HUB)]

    def check_allowed(self, arrays: bool = False) -> None:
        if not self._allowed or (arrays and ARRAYS not in self._allowed):
            what = (
                f"adapters as arrays; start it with {FLAG} {ARRAYS}"
                if arrays
                else f"changes to its adapters; see {FLAG}"
            )
            raise Forbidden(f"this server takes no {what}", code=NOT_ALLOWED)

    def add(self, engine: Served, name: str, source: str | Mapping[str, Any]) -> None:
        self.check_allowed(arrays=not isinstance(source, str))
        check_not_the_model(name, self._model)
        adapters, found = engine.intake.adapters, self._find(source) if isinstance(source, str) else source
        adapters.add(name, adapter := adapters.read(name, found, engine.runner.limits.adapter_rank))
        log.info("added adapter %r, of rank %d", name, adapter.rank)

    def remove(self, engine: Served, name: str) -> None:
        self.check_allowed()
        engine.intake.adapters.remove(name)
        log.info("removed adapter %r", name)

    def _find(self, source: str) -> Any:
        """The refusal is the same whether a path exists or not. A hub id never stands for a folder of that name."""
        for root in self._roots if 0 < len(source) <= 4096 and source.isprintable() else ():
            if (path := Path(os.path.realpath(root / source))).is_relative_to(root) and os.path.isdir(path):
                return path
        if HUB in self._allowed and HUB_ID.fullmatch(source):
            from jaxllm.weights.hub import Hub

            return Hub(source, None, "adapter_config.json")
        hub = ", nor a hub id" if HUB in self._allowed else ""
        raise Forbidden(
            f"{reprlib.repr(source)} is no folder within those of {FLAG}{hub}", param="source", code=NOT_ALLOWED
        )


def check_not_the_model(name: str, model: str) -> None:
    if name == model:
        raise InvalidArgument(f"{name!r} is the name of the model itself; give the adapter another", param="name")
