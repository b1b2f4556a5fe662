"""What version 0.1.0 released. The tests here let anything be added to it, and nothing be changed or taken away.

A failure means that someone's script, client or dashboard would break: mend the code, and leave the record alone.
"""

import tomllib
from pathlib import Path

RELEASED = tomllib.loads(Path(__file__).with_name("0.1.0.toml").read_text())
KEY = "released-key"


def missing_keys(value, expected):
    """Those of `expected` that a JSON value lacks. They are dotted paths, which pass through lists."""
    return set(expected) - set(key_paths(value))


def key_paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from key_paths(item, f"{prefix}{key}.")
