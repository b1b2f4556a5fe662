"""Reads what a user tells `jaxllm chat`: turns for the model, and commands."""

import contextlib
import enum
import re
import select
import sys
from collections.abc import Iterator

import click

HELP = """\
/clear  Start again.
/exit   Leave, as do /quit and Ctrl-D.
/help   Show this.
Ctrl-C stops an answer. Pasted text is one turn. To send /word to the model, type //word."""

_PASTE_SECONDS = 0.05  # lines that follow each other sooner were not typed
_COMMAND = re.compile(r"/[A-Za-z?][\w-]*(?:[ \t].*)?")  # which /usr/bin, /* and several lines are not
_SWITCHES = ("/think", "/no_think")  # Qwen3 reads these in a message
_EXITS, _HELPS = ("/exit", "/quit"), ("/help", "/?")


class Command(enum.Enum):
    CLEAR = "/clear"


def read_turns() -> Iterator[str | Command]:
    """Until the user leaves. Commands that do not concern the conversation are answered here."""
    typed = sys.stdin.isatty()  # a script could not correct a line that was held back
    for entry in _typed_or_pasted() if typed else _piped():
        text = entry.lstrip("\ufeff").strip()
        if text in _EXITS:
            return
        if text in _HELPS:
            click.echo(HELP, err=True)
        elif text == Command.CLEAR.value:
            yield Command.CLEAR
        elif typed and _COMMAND.fullmatch(text) and text.split()[0] not in _SWITCHES:
            click.echo(f"{text!r:.60} is not a command, and was not sent. These are:\n{HELP}", err=True)
        elif text:
            yield text.removeprefix("/") if _COMMAND.fullmatch(text[1:]) else text


def _piped() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield input()


def _typed_or_pasted() -> Iterator[str]:
    """Most terminals mark a paste, and readline then holds it until Enter. On others, it is lines that come at once."""
    with contextlib.suppress(ImportError):
        import readline  # gives input() editing and history

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            line = input("" if lines else "> ")
            if line in (*_EXITS, *_HELPS, Command.CLEAR.value):  # it may have been typed ahead, during an answer
                yield from ("\n".join(lines), line)
                lines = []
            elif select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                lines.append(line)
            else:
                yield "\n".join([*lines, line])
                lines = []
    yield "\n".join(lines)
