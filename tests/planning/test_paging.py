import random
from dataclasses import replace
from itertools import pairwise

import pytest

from jaxllm import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.planning.paging import choose_layout, layer_places
from jaxllm.planning.sizing import check_context, choose_limits, kv_tokens_for
from tests.configs import LLAMA_3_8B, config_of

LLAMA = config_of(LLAMA_3_8B)


def with_windows(windows):
    return replace(LLAMA, num_hidden_layers=len(windows), windows=tuple(windows), max_position_embeddings=131072)


GEMMA = with_windows(([1024] * 5 + [0]) * 8)


@pytest.mark.parametrize(
    ("windows", "drafting", "full", "sliding"),
    [
        ([0] * 32, False, 1, 0),
        ([262144] * 32, False, 1, 0),
        ([4096] * 32, False, 0, 1),
        ([4096] * 32, True, 1, 0),
        ([128, 0] * 12, False, 1, 1),
        (GEMMA.windows, True, 1, 5),
        ((GEMMA.windows * 2)[:62], False, 1, 5),
    ],
)
def test_common_shapes_get_few_tables(windows, drafting, full, sliding):
    layout = choose_layout(with_windows(windows), [range(len(windows))], drafting)
    assert (layout.full, layout.sliding) == (full, sliding)


def test_on_any_split_each_layer_has_a_place_of_its_own_that_keeps_what_it_sees():
    rng = random.Random(0)
    for _ in range(200):
        count = rng.randint(4, 70)
        config = with_windows(rng.choices([0, 100, 300], [rng.random(), 1, 1], k=count))
        edges = [0, *sorted(rng.sample(range(1, count), rng.randrange(4))), count]
        stages = [range(*ends) for ends in pairwise(edges)]
        layout = choose_layout(config, stages)
        places = layer_places(config, stages, layout)
        assert all(len({places[layer] for layer in stage}) == len(stage) for stage in stages)
        assert layout.tables * layout.layers <= 1.09 * max(map(len, stages)) and (layout.sliding or layout.full == 1)
        for window, (table, index) in zip(config.windows, places, strict=True):
            assert table < layout.tables and index < layout.layers
            assert table < layout.full or 0 < window <= layout.window


def limits_for(room=10**6, **chosen):
    check_context(options := Options(**chosen), GEMMA)
    return choose_limits(options, GEMMA, 1, True, room, False, choose_layout(GEMMA, [range(48)]))


def test_the_context_goes_as_far_beyond_the_pool_as_fits():
    """Five sliding tables hold a window, two steps of 256 and a page to spare. The full one gets the rest."""
    longest = 6 * 8192 - 5 * (1024 + 512 + 16)
    limits = limits_for(kv_cache_tokens=8192)
    assert (limits.kv_tokens, limits.max_context) == (8192, longest)
    assert kv_tokens_for(Options(), limits.layout, 1, True, longest) == 8192
    with pytest.raises(InvalidArgument, match=f"holds a sequence of {longest} tokens.*kv_cache_tokens to 8208"):
        limits_for(kv_cache_tokens=8192, max_context=longest + 1)
    assert limits_for(room=10000, max_context=longest).kv_tokens == 8192
    assert limits_for(kv_cache_tokens=1000).max_context == 1000
