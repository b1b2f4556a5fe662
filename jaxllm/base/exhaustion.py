"""Running out of memory: how XLA and the host say it, and what a user can do about it."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from jaxllm.base.errors import JaxllmError, OutOfMemory
from jaxllm.base.sizes import format_size

# The status is no guide. A kernel with too large a tile is RESOURCE_EXHAUSTED too, and a failed tuning is not.
_IN_JAX = re.compile(r"Out of memory|Failed to allocate request|Attempting to allocate|memory space hbm")
_IN_DRIVER = re.compile(r"CUDA_ERROR_OUT_OF_MEMORY|STATUS_ALLOC_FAILED|backend ran out of memory|: out of memory")
_ASKED = re.compile(r"allocat\w+ (?:request for )?([\d.]+) ?(bytes|[KMGT]?i?B\b|[KMGT]\b)")
_FRACTIONS = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"  # the older name, and the newer


@contextmanager
def naming_exhaustion(doing: str, platform: str, ways: Iterable[str]) -> Iterator[None]:
    """If the block runs out of memory, the error is an OutOfMemory that names the `ways` out."""
    try:
        yield
    except JaxllmError:
        raise
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise OutOfMemory(f"the host ran out of memory {doing}; {either([*ways, 'free some of it'])}") from error
    except (RuntimeError, ValueError) as error:  # JAX raises the latter from a compiled call
        if _IN_DRIVER.search(text := str(error)):
            raise OutOfMemory(
                f"the GPU's driver ran out of memory {doing}. It has only what JAX and other programs leave; "
                f"lower {_fraction()}, or stop those programs"
            ) from error
        if not _IN_JAX.search(text):
            raise
        ways = [*ways, *more_memory(platform)]
        raise OutOfMemory(f"the {platform.upper()} ran out of memory {doing}{_asked(text)}; {either(ways)}") from error


def lower(options: Mapping[str, int | None]) -> list[str]:
    """The way out that lowers those options that have a value."""
    named = [f"{name} (now {value})" for name, value in options.items() if value]
    return ["lower " + " or ".join(filter(None, [", ".join(named[:-1]), named[-1]]))] if named else []


def smaller_weights(quantize: str | None) -> list[str]:
    """`quantize` is the option, or the formats of a model that came quantized."""
    ways = {None: ["set quantize to int8 or int4"], "int8": ["set quantize to int4 (now int8)"]}
    return [*ways.get(quantize, []), "use more devices"]


def more_memory(platform: str) -> list[str]:
    return ["stop other programs on the card", f"raise {_fraction()}"] * (platform == "gpu")


def either(ways: Sequence[str]) -> str:
    return ", or ".join(ways)


def _fraction() -> str:
    name = next((name for name in _FRACTIONS if os.environ.get(name)), _FRACTIONS[-1])
    return f"{name}, the share of a card that JAX takes (now {os.environ.get(name) or 0.75})"


def _asked(text: str) -> str:
    if not (found := _ASKED.search(text)):
        return ""
    return f", when asked for {format_size(float(found[1]) * 1024 ** ('KMGT'.find(found[2][0]) + 1))} more"
