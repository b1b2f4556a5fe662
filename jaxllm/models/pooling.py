"""How a model was trained to be pooled into an embedding, if sentence-transformers saved it."""

from collections.abc import Callable
from pathlib import Path

from jaxllm.base.jsonfile import Settings

POOLING_FILE = "1_Pooling/config.json"
_PREFIX = "pooling_mode"
_NAMES = {"mean": "mean", "lasttoken": "last", "weightedmean": "weighted_mean"}


def read_pooling(file: Callable[[str], Path | None]) -> str:
    """Older files have a flag for each mode, and newer ones its name."""
    settings = Settings.read(file(POOLING_FILE))
    flagged = [key for key in settings.values if key.startswith(f"{_PREFIX}_") and settings.flag(key, False)]
    modes = [key.removeprefix(f"{_PREFIX}_").removesuffix("_tokens") for key in flagged]
    if (mode := settings.text(_PREFIX, " and ".join(modes) or "mean")) not in _NAMES:
        raise settings.error(f"the pooling is {mode!r}; pass one of {', '.join(_NAMES.values())} as pooling")
    return _NAMES[mode]
