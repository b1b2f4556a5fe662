"""The tokenizer of a model with an adapter, which was trained with whatever was saved beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from jaxllm.base.jsonfile import Settings
from jaxllm.text.chat import find_templates
from jaxllm.text.tokenizer import Tokenizer, load_tokenizer

Files = Callable[[str], Path | None]

# The files of a group come from one folder, or the model's old special tokens could override the adapter's new ones.
_GROUPS = (
    ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def has_own_text(adapter: Files) -> bool:
    return any(adapter(name) for group in _GROUPS for name in group) or _has_template(adapter)


def load_adapted_tokenizer(model: Files, adapters: Sequence[Files], chat_template: str | None) -> Tokenizer | None:
    """The vocabulary, the special tokens and the templates each come from the last that has them, the model first."""
    files = templates = model
    for adapter in adapters:
        files, templates = _over(files, adapter), adapter if _has_template(adapter) else templates
    return load_tokenizer(files, chat_template, templates)


def _over(under: Files, adapter: Files) -> Files:
    own = {name for group in _GROUPS if any(map(adapter, group)) for name in group}
    return lambda name: adapter(name) if name in own else under(name)


def _has_template(adapter: Files) -> bool:
    return any(find_templates(adapter, Settings.read(adapter("tokenizer_config.json")), None)[0].values())
