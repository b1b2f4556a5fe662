"""The adapters that requests may name, and which of them a runner holds.

Their factors stay in the engine's memory. A runner has a few slots, which are filled as requests need them, like pages.
So there may be more adapters than slots, and a new runner, which has none, needs no special care.
"""

import hashlib
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxllm.base.adapter_options import MAX_ADAPTER_RANK, MAX_ADAPTERS, adapter_choice, adapter_name
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.constraints.compiler import Compiler
from jaxllm.engine.step import Factors
from jaxllm.text.tokenizer import Tokenizer

NO_ADAPTER, OTHER_ADAPTER = "adapter_not_found", "other_adapter"  # codes of errors


class Adapter:
    """Never changes. A request keeps the one that it began with, whatever becomes of the name."""

    def __init__(self, factors: Factors, tokenizer: Tokenizer | None = None) -> None:
        self.factors = factors
        self.tokenizer = tokenizer  # if it was saved with one, or with a chat template
        self.compiler: Compiler | None = None  # of grammars, for that tokenizer
        self.rank = max((len(a) for a, _ in factors.values()), default=0)
        digest = hashlib.sha256()
        for name, pair in sorted(factors.items()):
            digest.update(f"{name} {len(pair[0])}".encode())
            for factor in pair:
                digest.update(np.ascontiguousarray(factor).data)
        self.digest = digest.digest()


def _no_reader(source: Any) -> Adapter:
    raise InvalidArgument("this engine has no model to read an adapter for")


class Adapters:
    """By name. Any thread may use it, and replicas share one."""

    def __init__(self, read: Callable[[Any], Adapter] = _no_reader, max_rank: int | None = None) -> None:
        self._read, self._max_rank = read, max_rank or MAX_ADAPTER_RANK
        self._lock = threading.Lock()
        self.named: dict[str, Adapter] = {}  # it is replaced, never changed

    def find(self, name: str | None) -> Adapter | None:
        if name is None:
            return None
        name, _, checksum = adapter_choice("adapter", name).partition("#")
        if (adapter := self.named.get(name)) is None:
            known = f"the adapters are {reprlib.repr(sorted(self.named))}" if self.named else "add it first"
            raise InvalidArgument(f"there is no adapter {name!r}; {known}", param="adapter", code=NO_ADAPTER)
        if checksum not in ("", adapter.digest.hex()):
            raise InvalidArgument(
                f"the adapter {name!r} has the checksum {adapter.digest.hex():.12} here, not {checksum:.12}; it was "
                "replaced, or a chain's servers have different ones. Add the same to all, and try again",
                param="adapter",
                code=OTHER_ADAPTER,
            )
        return adapter

    def read(self, name: str, source: Any, max_rank: int | None = None) -> Adapter:
        """Without adding it. `max_rank` is that of a runner which cannot make more room."""
        adapter_name("name", name)
        adapter, most = self._read(source), max_rank or self._max_rank
        if adapter.rank > most:
            way_out = "raise max_adapter_rank" if adapter.rank <= MAX_ADAPTER_RANK else "merge it with adapter="
            raise InvalidArgument(f"adapter {name!r} has the rank {adapter.rank}, but the limit is {most}; {way_out}")
        return adapter

    def add(self, name: str, adapter: Adapter) -> None:
        with self._lock:
            if name not in self.named and len(self.named) >= MAX_ADAPTERS:
                raise InvalidArgument(f"there are {MAX_ADAPTERS} adapters, which is the limit; remove one")
            self.named = self.named | {name: adapter}

    def remove(self, name: str) -> None:
        with self._lock:
            self.find(adapter_name("name", name))
            self.named = {other: adapter for other, adapter in self.named.items() if other != name}


class AdapterSlots:
    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self.unloaded: dict[int, Adapter] = {}  # for the engine to send before the next step

    def __getitem__(self, adapter: Adapter) -> int:
        return self._slots[adapter.digest]

    def take(self, adapter: Adapter, in_use: Iterable[Adapter | None]) -> bool:
        """Give it a slot, unless all are in use."""
        if adapter.digest in self._slots:
            self._slots.move_to_end(adapter.digest)
            return True
        if (slot := len(self._slots)) == self._size:
            busy = {other.digest for other in in_use if other}
            if (idle := next((digest for digest in self._slots if digest not in busy), None)) is None:
                return False
            slot = self._slots.pop(idle)
        self._slots[adapter.digest], self.unloaded[slot] = slot, adapter
        return True
