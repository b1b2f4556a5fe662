"""Builds a `tokenizers` pipeline from tokenizer.json, a SentencePiece model, or vocab.json with merges.txt."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings, read_bytes, read_json, read_text
from jaxllm.text.added_tokens import add_tokens

log = logging.getLogger(__name__)

SPACE = "▁"  # how SentencePiece spells one
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The special tokens of each class in transformers, for files that do not name them.
DEFAULT_TOKENS = {
    "Llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GPT2": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>"),
}
# Settings of tokenizer_config.json that change the ids or the text.
UNIMPLEMENTED = (
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "fast_tokenizer_files",
    "sanitize_control_tokens",
)


def read_backend(file: Callable[[str], Path | None], config: Settings) -> tuple[Tokenizer, dict[str, str]] | None:
    """The pipeline and its special tokens by name, such as bos_token. `config` is tokenizer_config.json."""
    model = Settings.read(file("config.json"))
    family = _family(config, model)
    complete = file("tokenizer.json")
    if complete:
        backend = _from_json(complete, config, family)
    elif config.has("auto_map"):
        raise config.error(
            "the tokenizer is the model's own code (auto_map), which jaxllm never runs; "
            "name a folder that has a tokenizer.json with --tokenizer"
        )
    elif path := file("tokenizer.model"):
        backend = _from_sentencepiece(path, config, family)
        family = "Llama"
    elif path := file("vocab.json"):
        family = "Qwen2" if family == "Qwen2" else "GPT2"
        backend = _from_merges(path, file("merges.txt"), config, family)
    else:
        return None

    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = config.flag("split_special_tokens", False)
    named = add_tokens(backend, file, config, DEFAULT_TOKENS.get(family, {}), check_ids=not complete)
    if not complete:  # tokenizer.json says for itself what goes around a text
        backend.post_processor = _surround(backend, config, named, bos=family == "Llama")
    else:
        _warn_of_overrides(complete, backend, config, named)
    _check_unimplemented(backend, config, mistral=model.text("model_type", "") == "mistral")
    return backend, named


def _warn_of_overrides(path: Path, backend: Tokenizer, config: Settings, named: dict[str, str]) -> None:
    around = backend.encode("").tokens
    for name, found in (("bos_token", around[:1]), ("eos_token", around[-1:])):
        adds = found == [named.get(name)]
        ambiguous = adds and name == "eos_token" and around == [named.get("bos_token")]  # OPT's BOS is its EOS
        if name in named and not ambiguous and config.flag(f"add_{name}", adds) != adds:
            log.warning(
                "%s adds %s %s token, which overrides add_%s", path, "a" if adds else "no", name[:3].upper(), name
            )


def _check_unimplemented(backend: Tokenizer, config: Settings, mistral: bool) -> None:
    for key in UNIMPLEMENTED:
        if config.values.get(key):
            raise config.error(f"{key} is set, which is not implemented; remove it, or name another with --tokenizer")
    # transformers mends only Mistral's large vocabularies, with a pattern that splits at capitals, and saves it so.
    mends = mistral and config.values.get("fix_mistral_regex") and backend.get_vocab_size() > 100_000
    if mends and "p{Lu}" not in backend.to_str():
        raise config.error("fix_mistral_regex is not implemented; load the tokenizer with transformers, and save it")
    # Old versions wrote this one by default, and transformers itself no longer applies it to BPE.
    if config.values.get("clean_up_tokenization_spaces") and not isinstance(backend.model, models.BPE):
        log.warning("%s sets clean_up_tokenization_spaces, but jaxllm keeps spaces before punctuation", config.origin)


def _family(config: Settings, model: Settings) -> str:
    """The class that transformers would choose, without its suffix."""
    model_type = model.text("model_type", "")
    if model_type in ("mistral", "mixtral", "phi3"):  # their files may say LlamaTokenizer, but are taken as they are
        return ""
    usual = {"qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2", "gpt2": "GPT2", "opt": "GPT2"}
    name = config.text("tokenizer_class", usual.get(model_type, ""))
    return name.removesuffix("Fast").removesuffix("Tokenizer").replace("LLaMA", "Llama")


def _surround(backend: Tokenizer, config: Settings, named: dict[str, str], bos: bool) -> processors.PostProcessor:
    before = ["bos_token"] if config.flag("add_bos_token", bos) and "bos_token" in named else []
    after = ["eos_token"] if config.flag("add_eos_token", False) and "eos_token" in named else []
    tokens = [{"id": key, "ids": [backend.token_to_id(named[key])], "tokens": [named[key]]} for key in before + after]
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=tokens)


def _unreadable(path: Path, error: object) -> InvalidArgument:
    return InvalidArgument(
        f"{path} is not a tokenizer that can be read ({error!s:.200}); "
        "download it again, or name another with --tokenizer"
    )


def _from_json(path: Path, config: Settings, family: str) -> Tokenizer:
    text = read_text(path)
    try:
        backend = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises no narrower type
        raise _unreadable(path, error) from None
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    # Llama's files put a space after every special token, whatever `legacy` says. As in transformers, `legacy` wins.
    if family == "Llama" and _only_marks_spaces(backend):
        backend.normalizer = None
        _mark_spaces(backend, config.flag("add_prefix_space", True), config.flag("legacy", False))
    elif family in ("GPT2", "Qwen2"):
        rules = backend.pre_tokenizer
        parts: Any = rules if isinstance(rules, pre_tokenizers.Sequence) else [rules]
        for rule in parts:
            if isinstance(rule, pre_tokenizers.ByteLevel):
                rule.add_prefix_space = config.flag("add_prefix_space", rule.add_prefix_space)
    return backend


def _only_marks_spaces(backend: Tokenizer) -> bool:
    sample = "A  1,2\tﬁ "
    text = backend.normalizer.normalize_str(sample) if backend.normalizer else sample
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    return [word.removeprefix(SPACE) for word in words] == [sample.replace(" ", SPACE)]


def _mark_spaces(backend: Tokenizer, prefix: bool, legacy: bool) -> None:
    """`prefix` starts the text with a space, and `legacy` does the same after each special token."""
    scheme = "never" if not prefix else "always" if legacy else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)


def _from_sentencepiece(path: Path, config: Settings, family: str) -> Tokenizer:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        proto.ParseFromString(read_bytes(path))
    except DecodeError:
        raise _unreadable(path, "it is damaged, or not a SentencePiece model") from None
    if not proto.HasField("normalizer_spec"):  # it comes last
        raise _unreadable(path, "it is cut short")
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
        raise _unreadable(path, "only BPE and unigram models with spaces before words are implemented")

    model: models.Model
    if trainer.model_type == trainer.UNIGRAM:
        model = models.Unigram([(p.piece, p.score) for p in proto.pieces], trainer.unk_id, trainer.byte_fallback)
    else:
        # SentencePiece stores no merges: it joins whichever neighbours make the piece with the best score.
        ids = {p.piece: i for i, p in enumerate(proto.pieces)}
        pieces = [p.piece for p in sorted(proto.pieces, key=lambda p: -p.score) if p.type == kinds.NORMAL]
        merges = [(p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if p[:i] in ids and p[i:] in ids]
        model = models.BPE(ids, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    prefix, legacy = config.flag("add_prefix_space", rules.add_dummy_prefix), config.flag("legacy", family != "Llama")
    if prefix and legacy and family != "Llama":  # SentencePiece adds its space even before another; Metaspace does not
        steps.append(normalizers.Replace(Regex(r"\A "), "  "))
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    _mark_spaces(backend, prefix, legacy)
    whole = [p for p in proto.pieces if p.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)]
    backend.add_tokens([AddedToken(p.piece, normalized=False, special=p.type != kinds.USER_DEFINED) for p in whole])
    return backend


def _from_merges(vocab: Path, merges: Path | None, config: Settings, family: str) -> Tokenizer:
    if merges is None:
        raise InvalidArgument(
            f"{vocab} needs a merges.txt beside it; download it, or name a tokenizer with --tokenizer"
        )
    lines = [line for line in read_text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    ids = read_json(vocab)
    if not lines and len(ids) > 300:  # more than the bytes and a few special tokens
        raise _unreadable(merges, "it is cut short")
    try:
        backend = Tokenizer(models.BPE(ids, [(left, right) for left, right in map(str.split, lines)]))
    except Exception as error:  # tokenizers raises no narrower type
        raise _unreadable(merges, f"with {vocab.name}: {error}") from None
    prefix = config.flag("add_prefix_space", False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=family == "GPT2")
    if family == "Qwen2":
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(QWEN_WORDS), behavior="isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    return backend
