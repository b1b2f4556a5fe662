"""`n=`, and the progress bar of a long call."""

import os
import pty
import select
import sys

import pytest

from jaxllm import InvalidArgument
from jaxllm.base import progress

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("caller", ["llm", "client"])
def test_choice_i_has_the_seed_plus_i(request, llm, caller):
    model, options = request.getfixturevalue(caller), {"max_tokens": 6, "ignore_eos": True}
    found = model.generate(["Hello", "Paris"], n=2, seed=5, **options)
    alone = llm.generate(["Hello", "Hello", "Paris", "Paris"], seed=5, **options)
    assert [[one.token_ids for one in own] for own in found] == [
        [one.token_ids for one in alone[start : start + 2]] for start in (0, 2)
    ]
    assert [one.text for one in model.chat(CHAT, n=1, seed=5, **options)] == [llm.chat(CHAT, seed=5, **options).text]
    assert len({tuple(one.token_ids) for one in model.generate("Hello", n=3, temperature=9, **options)}) == 3


@pytest.mark.parametrize("n", [0, 1.5, True, 10**9])
def test_a_bad_n(llm, n):
    with pytest.raises(InvalidArgument, match="n must be"):
        llm.generate("Hello", n=n)


@pytest.mark.parametrize(
    ("wanted", "long_seconds", "shown"), [(None, 0, True), (None, 600, False), (True, 600, True), (False, 0, False)]
)
def test_a_terminal_shows_a_bar_for_a_long_call(llm, monkeypatch, wanted, long_seconds, shown):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "LONG_SECONDS", long_seconds)
    monkeypatch.setattr(progress, "_bars", progress.cache(progress._bars.__wrapped__))
    with open(screen, "rb"), open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        llm.generate(["Hello"] * 2, max_tokens=2, progress=wanted)
        print("The end", file=sys.stderr, flush=True)
        drawn = b""
        while b"The end" not in drawn and select.select([screen], [], [], 60)[0]:
            drawn += os.read(screen, 2**16)
    assert b"The end" in drawn and (b"Generating" in drawn) == shown


def test_a_pipe_shows_no_bar(llm, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONG_SECONDS", 0)
    llm.generate(["Hello"] * 2, max_tokens=2)
    assert capsys.readouterr() == ("", "")
