"""Strategies that spoil a good file in a few places, which gets further into a parser than noise does."""

import copy
import json

from hypothesis import strategies as st

NUMBERS = [0, 1, 2, 3, -1, 4096, 2**31 - 1, 2**31, 2**32, 2**63, 2**64, 10**400, 0.5, 1e-18, 1e18, 1e308]
TEXTS = ["", ".", "..", "/", "a/../..", "\0", "\ud800", "²", "(", "a{99999999999}", "x" * 300, "9" * 5000, "{{"]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, *NUMBERS, *TEXTS]), st.integers(0, 400), st.floats(), st.text(max_size=5)
)


def _places(value):
    """Every container within a value, itself first."""
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _places(inner)


@st.composite
def damaged_json(draw, good, words=()):
    """As bytes. `words` are keys and values that mean something to the parser, beside those that `good` has."""
    document, word = copy.deepcopy(good), st.sampled_from([*words, *TEXTS])
    values = st.recursive(
        SCALARS | word, lambda v: st.lists(v, max_size=3) | st.dictionaries(word, v, max_size=3), max_leaves=4
    )
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(document))
        place = places[draw(st.just(0) | st.integers(0, len(places) - 1))]
        keys = list(place) if isinstance(place, dict) else range(len(place))
        action = draw(st.sampled_from(["replace", "replace", "add", "remove", "rename"])) if keys else "add"
        value = place.pop(key := draw(st.sampled_from(keys))) if action != "add" else None
        if action != "remove":
            value = value if action == "rename" else draw(SCALARS | values)
            if isinstance(place, list):
                place.insert(key if action == "replace" else 0, value)
            else:
                place[key if action == "replace" else draw(word)] = value
    return json.dumps(document).encode()


@st.composite
def damaged_bytes(draw, good, within=None):
    start = draw(st.integers(0, within or len(good)))
    lost = draw(st.sampled_from([0, 1, 8, len(good)]))
    return good[:start] + draw(st.binary(max_size=8) | st.just(b"[" * 100_000)) + good[start + lost :]


def damaged(good, words=()):
    spoilt = damaged_json(good, words)
    return st.one_of(spoilt, spoilt.map(bytes), spoilt.map(bytes), damaged_bytes(json.dumps(good).encode()))
