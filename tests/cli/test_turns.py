"""What `jaxllm chat` makes of a pipe, and of a real terminal."""

import ast
import io
import os
import pty
import subprocess
import sys

import pytest

from jaxllm.cli.turns import Command, read_turns

ECHO = "from jaxllm.cli.turns import read_turns\nfor turn in read_turns(): print('<<%r>>' % str(turn), flush=True)"
PARAGRAPH = "Explain:\n\n    x = 1\n/help me"


@pytest.mark.parametrize(
    ("piped", "turns", "said"),
    [
        ("a\n\nb\n/clear\nc\n/quit\nd\n", ["a", "b", Command.CLEAR, "c"], ""),
        ("/help\na", ["a"], "/clear  Start again"),
        ("/claer\n/set x 1\na", ["/claer", "/set x 1", "a"], ""),
        ("/no_think Hi\n/think", ["/no_think Hi", "/think"], ""),
        ("/usr/bin is?\n//no_think Hi\n// a comment\n/", ["/usr/bin is?", "/no_think Hi", "// a comment", "/"], ""),
    ],
)
def test_a_pipe_has_a_turn_or_a_command_on_each_line(monkeypatch, capsys, piped, turns, said):
    monkeypatch.setattr("sys.stdin", io.StringIO(piped))
    assert list(read_turns()) == turns
    output, errors = capsys.readouterr()
    assert output == "" and said in errors and bool(said) == bool(errors)


def test_a_paste_is_one_turn():
    terminal, theirs = pty.openpty()
    settings = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with (
        open(terminal, "r+b", buffering=0) as screen,
        subprocess.Popen(
            [sys.executable, "-c", ECHO], stdin=theirs, stdout=theirs, stderr=theirs, env=settings
        ) as chat,
    ):
        os.close(theirs)

        def read_until(end):
            shown = b""
            while not shown.endswith(end):
                shown += screen.read(1)
            return shown.decode()

        def turn_after(keys):
            screen.write(keys.replace("\n", "\r").encode())
            read_until(b"<<")
            turn = ast.literal_eval(read_until(b">>")[:-2])
            read_until(b"> ")
            return turn

        try:
            wants_marks = "\x1b[?2004h" in read_until(b"> ")
            assert turn_after(PARAGRAPH + "\n") == PARAGRAPH
            assert turn_after("Hello\n") == "Hello"
            screen.write(b"/claer\r")
            read_until(b"'/claer' is not a command")
            read_until(b"> ")
            if wants_marks:  # libedit does not
                assert (
                    turn_after(f"\x1b[200~{PARAGRAPH}\n/exit\n\x1b[201~and more\n") == f"{PARAGRAPH}\n/exit\nand more"
                )
            screen.write(b"Bye\r/exit\r")
            assert read_until(b">>").endswith("<<'Bye'>>") and chat.wait(60) == 0
        finally:
            chat.kill()
