"""What the names of GGUF files say: the parts of a split model, and which of several quantizations a tag means."""

import re
from collections import Counter
from collections.abc import Iterable

from jaxllm.base.errors import InvalidArgument

_ENDING = re.compile(r"(?:-(?P<part>\d{5})-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)\Z", re.IGNORECASE)
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])")


def is_gguf(file: str) -> bool:
    return bool(_ENDING.search(file))


def stem(file: str) -> str:
    """Less the suffix, and any part's number."""
    return _ENDING.sub("", file)


def parts(file: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    ending = _ENDING.search(file)
    if not ending or not ending["part"] or not 0 < int(ending["part"]) <= int(ending["count"]):
        return [file]
    count, name = ending["count"], stem(file)
    return [f"{name}-{part + 1:05}-of-{count}{ending['suffix']}" for part in range(int(count))]


def models_among(files: Iterable[str]) -> list[str]:
    """One file for each language model. Of one that is there both whole and split, the whole one."""
    found = {stem(file): file for file in sorted(files, key=lambda file: (-len(file), file)) if _is_model(file)}
    return sorted(parts(file)[0] for file in found.values())


def choose(place: str, models: list[str], tag: str | None) -> str:
    """The model that a tag such as Q4_K_M means, or else the only one. `place` is the folder or the repository."""
    if not models:
        raise InvalidArgument(
            f"{place} lists no GGUF model to take {tag!r} from; leave that out, or name a file as {place}:FILE.gguf"
        )
    found = models
    if tag is not None:
        word = re.compile(rf"(?<![A-Z0-9]){re.escape(tag.upper())}(?![A-Z0-9_])")
        found = [file for file in models if tag.upper() in (_tag(file), file.upper())]
        found = found or [file for file in models if word.search(file.upper())]
    if len(found) == 1:
        return found[0]
    counts = Counter(map(_tag, models))
    choices = [own if (own := _tag(file)) and counts[own] == 1 else file for file in found or models]
    problem = f"has {len(found) or 'no'} GGUF models" + ("" if tag is None else f" that match {tag!r}")
    raise InvalidArgument(f"{place} {problem}; choose one of {', '.join(choices)}, as in {place}:{choices[0]}")


def _tag(file: str) -> str | None:
    """The last, since a name may also say what the file was made from."""
    tags = _TAG.findall(stem(file).upper())
    return tags[-1] if tags else None


def _is_model(file: str) -> bool:
    """Not a projector for pictures, a quantizer's statistics, or what macOS keeps beside a file."""
    name = file.rpartition("/")[2].lower()
    other = "mmproj" in name or name.startswith("._") or ("imatrix" in name and not _tag(name))
    return is_gguf(file) and not other
