"""Which layers share a page of the KV cache, and how long a sequence then fits in a pool."""

from bisect import bisect_right
from collections.abc import Sequence

from jaxllm.engine.step import PageLayout
from jaxllm.engine.tables import pages_needed
from jaxllm.models.config import ModelConfig

MAX_PADDING = 1 / 12  # of a stage's layers, that a layout may add as empty places in its pages
_TABLE_COST = 0.03  # one more table must save this share of a long sequence's memory
_LONG = 8  # windows, in a long sequence


def choose_layout(config: ModelConfig, stages: Sequence[range], drafting: bool = False) -> PageLayout:
    """`stages` has each one's layers. A draft model needs a full table, so where there is none, no table slides."""
    slots = max(map(len, stages))
    keeping = max(sum(not _window(config, layer) for layer in stage) for stage in stages)
    window = max(_window(config, layer) for stage in stages for layer in stage)
    if drafting and not keeping:
        keeping = slots

    def with_pages_of(layers: int) -> PageLayout:
        full = -(-keeping // layers)
        sliding = -(-slots // layers) - full
        return PageLayout(full, sliding, window if sliding else 0, layers)

    def cost(layout: PageLayout) -> float:
        return layout.layers * (layout.full + layout.sliding / _LONG) * (1 + _TABLE_COST * layout.tables)

    layouts = map(with_pages_of, range(1, slots + 1))
    return min((each for each in layouts if each.tables * each.layers <= slots * (1 + MAX_PADDING)), key=cost)


def layer_places(config: ModelConfig, stages: Sequence[range], layout: PageLayout) -> list[tuple[int, int]]:
    """For each layer of the stages, its table and its place in that table's pages.

    A stage fills the tables in order, first with the layers that see everything. So one with a window may be left in a
    full table, which only keeps more than it needs.
    """
    places: dict[int, tuple[int, int]] = {}
    for stage in stages:
        ordered = sorted(stage, key=lambda layer: bool(_window(config, layer)))
        places |= {layer: divmod(rank, layout.layers) for rank, layer in enumerate(ordered)}
    return [places[layer] for layer in sorted(places)]


def longest_sequence(layout: PageLayout, pages: int, ahead: int, limit: int) -> int:
    """The most tokens, up to `limit`, whose `pages_needed` a pool of so many pages has."""
    return bisect_right(range(1, limit + 1), pages, key=lambda tokens: pages_needed(layout, tokens, ahead))


def _window(config: ModelConfig, layer: int) -> int:
    """0 also for a window that no sequence outgrows."""
    return window if (window := config.windows[layer]) < config.max_position_embeddings else 0
