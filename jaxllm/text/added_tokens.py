"""The special and added tokens that the files beside a vocabulary list."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from jaxllm.base.jsonfile import Settings

log = logging.getLogger(__name__)

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_tokens(
    backend: Tokenizer,
    file: Callable[[str], Path | None],
    config: Settings,
    defaults: Mapping[str, str],
    check_ids: bool,
) -> dict[str, str]:
    """Add them, and return the special ones that have a name, such as bos_token."""
    by_id = config.has("added_tokens_decoder")  # since transformers 4.34 this replaces the two other files
    files = [Settings(dict(defaults), ""), config]
    if not by_id:
        files.append(Settings.read(file("special_tokens_map.json")))
    named, unnamed = _special_tokens(files)
    special = {token.content: token for token in [*unnamed, *named.values()]}

    if by_id:
        listing = config.section("added_tokens_decoder")
        if wrong := [key for key in listing.values if not key.isdecimal() or len(key) > 10]:
            raise listing.error(f"each key must be a token id, found {wrong[0]!r:.40}")
        numbered = {int(key): _token(listing, key, value) for key, value in listing.values.items()}
    else:
        listing, known = Settings.read(file("added_tokens.json")), _added(backend)
        numbered = {
            listing.size(text, least=0): special.get(text) or _token(listing, "a token", text)
            for text in listing.values
            if text not in known
        }
    backend.add_tokens([numbered[number] for number in sorted(numbered)])
    for number, token in numbered.items():
        if token.content and (found := backend.token_to_id(token.content)) != number:
            problem = listing.error(
                f"the token {token.content!r:.60} has id {number} here, but {found} by the vocabulary; "
                "take all the tokenizer's files from one model"
            )
            if check_ids:
                raise problem
            log.warning("%s", problem)
            break

    known = _added(backend)
    backend.add_special_tokens([token for text, token in special.items() if text not in known])
    # An end token must stay out of the text even where its entry does not call it special.
    backend.add_special_tokens([known[token.content] for token in named.values() if token.content in known])
    return {key: token.content for key, token in named.items()}


def _added(backend: Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in backend.get_added_tokens_decoder().values()}


def _token(settings: Settings, key: str, value: Any, **forced: bool) -> AddedToken:
    """Files hold a token as its text, or as an object with its text and flags."""
    if not isinstance(value, str | dict):
        raise settings.wrong(key, "a token's text, or an object with its content")
    entry = Settings({"content": value} if isinstance(value, str) else value, f"{settings.origin}, in {key}")
    flags = {flag: entry.flag(flag, False) for flag in FLAGS if entry.has(flag)} | forced
    return AddedToken(entry.text("content"), **{"normalized": not flags.get("special"), **flags})


def _special_tokens(files: list[Settings]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name, where the last file wins and null means that there is none, and those without."""
    named: dict[str, AddedToken] = {}
    unnamed = []
    for settings in files:
        entries = {key: value for key, value in settings.values.items() if key.endswith("_token")}
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = settings.get(key, [], (list, dict), "a list of tokens")
            if isinstance(extra, dict):
                entries |= extra
            else:
                unnamed += [_token(settings, key, value, special=True) for value in extra]
        for key, value in entries.items():
            if value is None:
                named.pop(key, None)
            elif not key.startswith("add_") and not isinstance(value, bool):  # switches, such as add_bos_token
                token = _token(settings, key, value, special=True)
                if token.content:  # the first Llama conversions left these empty
                    named[key] = token
    return named, unnamed
