"""The pool of KV pages, and the prefix cache that lives in its free ones."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from jaxllm.engine.step import PAGE_SIZE

Key = tuple[bytes, int]  # of a cached page: its `page_key`, and the number of its table


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def root_key(salt: str | None, long: bool, adapter: bytes = b"") -> bytes:
    """What comes before a first page. Being personalised, it is never the key of some tokens."""
    key = b"" if salt is None else hashlib.blake2b(salt.encode(), digest_size=16, person=b"salt").digest()
    key = hashlib.blake2b(key + adapter, digest_size=16, person=b"adapter").digest() if adapter else key
    return hashlib.blake2b(key, digest_size=16, person=b"long").digest() if long else key


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by all the tokens up to its end."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but cached, least recently used first
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def lookup(self, keys: Iterable[Key]) -> list[int]:
        """The cached pages of the longest known prefix."""
        found = []
        for key in keys:
            if key not in self._page_of:
                break
            found.append(self._page_of[key])
        return found

    def claim(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Take `shared` and `count` new pages after them, or nothing if there are too few."""
        if count + sum(page in self._idle for page in shared) > self.free:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._blank.pop() if self._blank else self._evict() for _ in range(count))]
        for page in pages:
            self._users[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def remember(self, key: Key, page: int) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def forget_pages(self, pages: Iterable[int]) -> None:
        """Take pages that are in use out of the prefix cache."""
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
