"""The methods of LLM for the adapters that requests name."""

import abc
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from jaxllm.api.lockstep import Collective, collective
from jaxllm.base.adapter_options import DEFAULT_SLOTS, adapter_source, room_for
from jaxllm.engine.engine import Engine
from jaxllm.mesh.hosts import Hosts


class LocalAdapters(abc.ABC):
    _engine: Any

    @property
    @abc.abstractmethod
    def _engines(self) -> list[Engine]:
        """One for each replica."""

    @property
    def adapters(self) -> list[str]:
        """The names that requests may give."""
        return list(self._engine.intake.adapters.named)

    @collective
    def add_adapter(self, name: str, source: str | os.PathLike | Mapping[str, Any]) -> None:
        """Add a LoRA adapter, or replace the one of that name. Requests that have begun keep what they have.

        `source` is peft's folder, a hub id, or a mapping from peft's names to arrays in any sharding, whose change to a
        matrix is lora_B @ lora_A. Nothing is compiled if there is room for its rank: see `max_adapter_rank`.
        """
        adapters = self._engine.intake.adapters
        hosts = self._engine.hosts if isinstance(self._engine, Collective) else Hosts()
        adapter = hosts.together(lambda: adapters.read(name, adapter_source("source", source)))
        hosts.check_same({"the adapter": adapter.digest.hex()[:12]}, "give every process the same files")
        for engine in self._engines:
            if not _has_room(engine, adapter.rank):
                engine.between_steps(partial(_make_room, engine, adapter.rank)).result()
        adapters.add(name, adapter)

    @collective
    def remove_adapter(self, name: str) -> None:
        """Requests that have begun with it still end with it."""
        self._engine.intake.adapters.remove(name)


def _has_room(engine: Engine, rank: int) -> bool:
    return engine.runner.limits.adapter_rank >= max(rank, 1)


def _make_room(engine: Engine, rank: int) -> None:
    from jaxllm.runner.pool import add_slots

    runner: Any = engine.runner
    if not _has_room(engine, rank):  # or another thread has just made it
        add_slots(runner, runner.limits.adapters or DEFAULT_SLOTS, room_for(rank))
        engine.forget_adapters()
