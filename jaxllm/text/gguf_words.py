"""How each byte-level vocabulary in a GGUF file cuts text into words. The file has only a name for that."""

from dataclasses import dataclass

_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
# DeepSeek lists the letters that have a case, less Armenian's small ones, Georgian's, and some rare ones.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68\U0001d400-\U0001df2a"
_CASED = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + _UNLISTED + "]]+"


def _gpt4(digits: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _at_capitals(digits: str, ending: str = "") -> str:
    """As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class Words:
    patterns: tuple[str, ...]  # each cuts the pieces that those before it left
    whole: bool = False  # a word that is a token needs no merges
    bos: bool = False  # whether a text starts with BOS, if the file does not say


_BY_NAMES = {
    "default": Words((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": Words((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Words((_DIGIT, _GPT2)),
    "falcon": Words((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Words((_gpt4(_DIGITS),), whole=True, bos=True),
    "dbrx smaug-bpe": Words((_gpt4(_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": Words((_gpt4(_DIGIT),)),
    "tekken pixtral": Words((_at_capitals(_DIGIT),), whole=True, bos=True),
    "gpt-4o llama4 kanana2": Words((_at_capitals(_DIGITS, f"{_CONTRACTION}?"),)),
    "bloom poro-chat gpt3-finnish": Words((_BLOOM,)),
    "viking": Words((_BLOOM, _DIGIT)),
    "deepseek-coder": Words((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Words(
        (
            r"[\r\n]",
            _CASED,
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"\s+\z",
            _CJK,
            _NUMBER,
        )
    ),
}
WORDS = {name: words for names, words in _BY_NAMES.items() for name in names.split()}
