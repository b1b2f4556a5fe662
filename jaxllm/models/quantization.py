"""What a model's config says of weights that another tool quantized. A scheme that we cannot read is refused here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings

GPTQ, AWQ, COMPRESSED, FP8 = "GPTQ", "AWQ", "compressed-tensors", "FP8"
OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # early models say so only in these
ORIGINAL = "use the original, unquantized model with --quantize int8 or int4"
_KEYS = ("quantization_config", "compression_config", "quantization")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True)
class Scheme:
    """How one matrix is quantized. A weight is scale * (code - zero point), or in FP8 scale * code."""

    bits: int
    group: int | None = None  # the columns that share a scale, if not all do
    rows: int = 1  # that share a scale. Without a `group`, the whole matrix may also have one
    symmetric: bool = True  # every zero point is the middle code
    reordered: bool = False  # a group's columns are not neighbours
    floats: bool = False

    def __str__(self) -> str:
        text = "FP8" if self.floats else f"{'symmetric' if self.symmetric else 'asymmetric'} {self.bits} bits"
        if self.group:
            text += f" in groups of {self.group}" if self.rows == 1 else f" in blocks of {self.rows}x{self.group}"
        return text + " with reordered columns" * self.reordered


Rules = tuple[tuple[re.Pattern[str], Scheme], ...]


@dataclass(frozen=True)
class Quantization:
    """Which matrices are quantized shows in the tensors' names, so lists of layers to leave out are not needed."""

    method: str
    origin: str  # the file, for messages
    usual: Scheme | None  # None if only activations or the KV cache are quantized
    rules: Rules = ()  # for some layers; the first that matches the start of a name counts
    named: Mapping[str, Scheme] = field(default_factory=dict)  # by whole names, which come before the rules
    zeros_less_one: bool = False  # as GPTQ's first version stores them

    def scheme(self, module: str) -> Scheme | None:
        matches = (scheme for pattern, scheme in self.rules if pattern.match(module))
        return self.named.get(module) or next(matches, self.usual)


def read_quantization(file: Callable[[str], Path | None], published: str | None = None) -> Quantization | None:
    """`published` is the quant_method that an architecture reads by itself. It then takes no other."""
    settings, method = _find(file)
    if settings is None or (published and method == published):
        return None
    if published or method not in _READERS:
        raise settings.error(
            f"the weights were quantized with {method.upper() or 'MLX or another tool':.40}, but jaxllm reads only "
            f"{published.upper() if published else 'GPTQ, AWQ, compressed-tensors and FP8'} here; {ORIGINAL}"
        )
    return _READERS[method](settings)


def quantization_method(file: Callable[[str], Path | None]) -> str:
    """In lower case, or empty if the config names none."""
    return _find(file)[1]


def _find(file: Callable[[str], Path | None]) -> tuple[Settings | None, str]:
    config = Settings.read(file("config.json"))
    for place in (config, _if_object(config, "text_config")):
        for key in _KEYS:
            if value := place.values.get(key):
                if not isinstance(value, dict):
                    raise place.error(f"{key} says that the weights were quantized with {value!s:.40}; {ORIGINAL}")
                return place.section(key), _method(place.section(key), "gptq" if "desc_act" in value else "")
    for name, method in OWN_FILES.items():
        if path := file(name):
            settings = Settings.read(path)
            return settings, _method(settings, method)
    return None, ""


def _method(settings: Settings, default: str) -> str:
    return settings.text("quant_method", default).lower().replace("compressed_", "compressed-")


def _gptq(settings: Settings) -> Quantization:
    default = "marlin" if settings.flag("is_marlin_format", False) else settings.text("format", "gptq")
    format = _choice(settings, "checkpoint_format", default, ("gptq", "gptq_v2"))
    _choice(settings, "pack_dtype", "int32", ("int32",))
    meta = _if_object(settings, "meta")
    if settings.values.get("rotation") or meta.values.get("rotation"):
        raise _unsupported(settings, "rotation")
    settings = settings.over(static_groups=meta.values.get("static_groups"))
    dynamic, rules = settings.section("dynamic"), []
    for pattern in dynamic.values:
        if not pattern.startswith("-:"):  # those layers are floats
            own = dynamic.section(pattern)
            rules.append((_pattern(dynamic, pattern.removeprefix("+:")), _gptq_scheme(own.over(**settings.values))))
    return Quantization(GPTQ, settings.origin, _gptq_scheme(settings), tuple(rules), zeros_less_one=format == "gptq")


def _gptq_scheme(settings: Settings) -> Scheme:
    if (bits := settings.size("bits")) not in (2, 3, 4, 8):
        raise _unsupported(settings, f"GPTQ with {bits} bits")
    group = _group(settings, "group_size", -1)
    reordered = bool(group) and settings.flag("desc_act", False) and not settings.flag("static_groups", False)
    return Scheme(bits, group, symmetric=settings.flag("sym", False), reordered=reordered)


def _awq(settings: Settings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        _choice(settings, key, "gemm", ("gemm",))
    if settings.text("backend", "").lower() == "llm-awq":
        raise _unsupported(settings, "the backend llm-awq")
    if (bits := settings.size("w_bit" if settings.has("w_bit") else "bits", 4)) != 4:
        raise _unsupported(settings, f"AWQ with {bits} bits")
    group = _group(settings, "q_group_size" if settings.has("q_group_size") else "group_size", 128)
    return Quantization(AWQ, settings.origin, Scheme(bits, group, symmetric=False))


def _fp8(settings: Settings) -> Quantization:
    _choice(settings, "expert_dtype", "fp8", ("fp8",))
    rows, group = _block(settings, "weight_block_size") if settings.has("weight_block_size") else (1, None)
    return Quantization(FP8, settings.origin, Scheme(8, group, rows, floats=True))


def _compressed(settings: Settings) -> Quantization:
    _choice(settings.section("sparsity_config"), "format", "dense", ("dense",))
    if settings.section("transform_config").values:
        raise _unsupported(settings, "transform_config")
    groups, targets = settings.section("config_groups"), dict[str, Scheme]()
    for group in map(groups.section, groups.values):
        if group.has("weights"):
            _choice(group, "format", settings.text("format", "pack-quantized"), _COMPRESSED_FORMATS)
            scheme = _compressed_scheme(group.section("weights"))
            targets |= dict.fromkeys(map(str, group.get("targets", ["Linear"], list, "a list of layers")), scheme)
    rules = [(_pattern(groups, target[3:]), targets[target]) for target in sorted(targets) if target.startswith("re:")]
    if "Embedding" in targets:
        rules.append((re.compile(r".*(embed_tokens|embed_in|word_embeddings|wte)$"), targets["Embedding"]))
    usual = targets.get("Linear", next(iter(targets.values()), None))
    return Quantization(COMPRESSED, settings.origin, usual, tuple(rules), targets)


def _compressed_scheme(settings: Settings) -> Scheme:
    bits, symmetric = settings.size("num_bits", 8, least=2, most=8), settings.flag("symmetric", True)
    floats = _choice(settings, "type", "int", ("int", "float")) == "float"
    if floats and (bits != 8 or not symmetric):
        raise _unsupported(settings, f"{'FP' if symmetric else 'asymmetric FP'}{bits}")
    if "uint8" in settings.text("scale_dtype", ""):
        raise _unsupported(settings, "MXFP8" if floats else "a scale_dtype of uint8")
    group = _group(settings, "group_size", -1)
    strategy = _choice(settings, "strategy", "group" if group else "tensor", ("tensor", "channel", "group", "block"))
    rows, group = _block(settings, "block_structure") if strategy == "block" else (1, group)
    reordered = str(settings.values.get("actorder")).lower() in ("true", "group", "dynamic")
    return Scheme(bits, group if strategy in ("group", "block") else None, rows, symmetric, reordered, floats)


def _if_object(settings: Settings, key: str) -> Settings:
    return settings.section(key) if isinstance(settings.values.get(key), dict) else Settings({}, settings.origin)


def _group(settings: Settings, key: str, default: int) -> int | None:
    if (size := settings.size(key, default, least=-1)) == 0:
        raise settings.wrong(key, "a positive number, or -1 for whole rows")
    return size if size > 0 else None


def _block(settings: Settings, key: str) -> tuple[int, int]:
    sizes = settings.values.get(key)
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in sizes):
        raise settings.wrong(key, "two positive whole numbers, such as [128, 128]")
    return sizes[0], sizes[1]


def _choice(settings: Settings, key: str, default: str, known: tuple[str, ...]) -> str:
    if (value := settings.text(key, default).lower()) not in known:
        raise _unsupported(settings, f"the {key} {value!r:.40} (only {', '.join(known)})")
    return value


def _pattern(settings: Settings, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise settings.error(f"{pattern!r:.80} is not a regular expression ({error}); correct it") from None


def _unsupported(settings: Settings, what: str) -> InvalidArgument:
    return settings.error(f"jaxllm does not read {what}; {ORIGINAL}")


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8, "fbgemm_fp8": _fp8}
