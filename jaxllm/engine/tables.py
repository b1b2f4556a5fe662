"""A sequence's page tables: which pages it takes as it grows, finds in the prefix cache, and gives back.

A *block* is 16 positions, and has one page in each table. Full tables keep all their blocks. Sliding tables keep those
from the window of the oldest token that may still be computed, and take new ones only a few steps ahead of it.
"""

from collections.abc import Iterator, Sequence

from jaxllm.engine.pages import PagePool, pages_for
from jaxllm.engine.step import ONE_TABLE, PAGE_SIZE, PageLayout


def sliding_blocks(layout: PageLayout, ahead: int) -> int:
    """The most that a window and `ahead` new tokens can touch."""
    return pages_for(layout.window - 1 + ahead) + 1


def pages_needed(layout: PageLayout, tokens: int, ahead: int | None) -> int:
    """The most that a sequence holds on its way to so many tokens. `ahead` is as for `PageTables`."""
    blocks = pages_for(tokens)
    kept = blocks if ahead is None else min(blocks, sliding_blocks(layout, ahead))
    return blocks * layout.full + kept * layout.sliding


class PageTables:
    """At most `ahead` of its tokens are in flight at once. With None it gives nothing back, as a session must not.

    Both lists run block by block, and have a page for each of their tables in turn.
    """

    def __init__(self, layout: PageLayout = ONE_TABLE, ahead: int | None = None) -> None:
        self._layout, self._ahead = layout, ahead
        self._full: list[int] = []
        self._sliding: list[int] = []
        self._first = 0  # the block that `_sliding` starts with

    def __len__(self) -> int:
        return len(self._full) + len(self._sliding)

    def __iter__(self) -> Iterator[int]:
        return iter(self._full + self._sliding)

    @property
    def reach(self) -> int:
        """The position up to which every table has pages."""
        if self._layout.sliding:  # which are never ahead of the full ones
            return (self._first + len(self._sliding) // self._layout.sliding) * PAGE_SIZE
        return len(self._full) // self._layout.full * PAGE_SIZE

    def start(self, pool: PagePool, keys: Sequence[bytes], stop: int) -> int | None:
        """Share the longest cached prefix of the blocks `keys`, and take new pages for the rest up to `stop`.

        Returns how many blocks are shared. If there are too few pages it takes none, and returns None.
        """
        count, full, sliding = self._find(pool, keys)
        self._full, self._sliding, self._first = full, sliding, self._first_seen(count * PAGE_SIZE)
        if (pages := pool.claim(self.missing(stop), full + sliding)) is None:
            self._full, self._sliding, self._first = [], [], 0
            return None
        self._extend(stop, pages[len(self) :])
        return count

    def missing(self, stop: int) -> int:
        """How many more pages it needs for its next steps towards `stop`."""
        return 0 if stop <= self.reach else sum(self._missing(stop))

    def grow(self, pool: PagePool, stop: int) -> None:
        """Take those pages, if the pool has them all."""
        if pages := pool.claim(self.missing(stop)):
            self._extend(stop, pages)

    def slide(self, pool: PagePool, position: int) -> None:
        """Give back what no token from `position` on will see. A sequence may also go back to position 0."""
        if self._ahead is None or (first := self._first_seen(position)) == self._first:
            return
        passed = (first - self._first) * self._layout.sliding if position else len(self._sliding)
        pool.release(self._sliding[:passed][::-1])  # the oldest is evicted first
        self._sliding, self._first = self._sliding[passed:], first

    def release(self, pool: PagePool) -> None:
        pool.release(self._sliding)
        pool.release(self._full)
        self._full, self._sliding, self._first = [], [], 0

    def remember(self, pool: PagePool, keys: Sequence[bytes], start: int) -> None:
        """Offer the blocks from `start` on to the prefix cache, before the window passes them."""
        full, sliding = self._layout.full, self._layout.sliding
        for block, key in enumerate(keys[start:], start):
            held = block - self._first
            pages = self._full[block * full : (block + 1) * full] + self._sliding[held * sliding : (held + 1) * sliding]
            for table, page in enumerate(pages):
                pool.remember((key, table), page)

    def full_row(self, stop: int) -> list[int]:
        """Its row of `Step.page_tables`, for a piece that ends at `stop`."""
        return self._full[: pages_for(stop) * self._layout.full]

    def sliding_row(self, start: int, stop: int) -> list[int]:
        """Its row of `Step.sliding_tables`."""
        count = self._layout.sliding
        return self._sliding[(self._first_seen(start) - self._first) * count : (pages_for(stop) - self._first) * count]

    def first_table(self, start: int, stop: int) -> list[int]:
        """The pages of these blocks in the first full table, whose numbers the draft model uses too."""
        count = self._layout.full
        return self._full[start * count : stop * count : count]

    def _first_seen(self, position: int) -> int:
        """The oldest block in the window of a position."""
        return max(position + 1 - self._layout.window, 0) // PAGE_SIZE if self._layout.sliding else 0

    def _missing(self, stop: int) -> tuple[int, int]:
        layout, blocks = self._layout, pages_for(stop)
        kept = blocks - self._first
        if self._ahead is not None:
            kept = min(kept, sliding_blocks(layout, self._ahead))
        return max(blocks * layout.full - len(self._full), 0), max(kept * layout.sliding - len(self._sliding), 0)

    def _extend(self, stop: int, pages: list[int]) -> None:
        full = self._missing(stop)[0]
        self._full += pages[:full]
        self._sliding += pages[full:]

    def _find(self, pool: PagePool, keys: Sequence[bytes]) -> tuple[int, list[int], list[int]]:
        """The longest prefix that is cached whole in the full tables, and with its last window in the sliding ones."""
        layout = self._layout
        full = pool.lookup((key, table) for key in keys for table in range(layout.full))
        count = block = len(full) // layout.full if layout.full else len(keys)
        window: list[list[int]] = []  # from the prefix's end backwards
        while layout.sliding and block > self._first_seen(count * PAGE_SIZE):
            block -= 1
            window.append(pool.lookup((keys[block], table) for table in range(layout.full, layout.tables)))
            if len(window[-1]) < layout.sliding:
                count, window = block, []
        return count, full[: count * layout.full], [page for pages in reversed(window) for page in pages]
