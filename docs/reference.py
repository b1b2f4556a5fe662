"""Writes reference.md from the declarations of the options and commands."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import click

from jaxllm.base.options import Options
from jaxllm.cli.main import cli
from jaxllm.engine.sampling import Sampling

PAGE = Path(__file__).with_name("reference.md")
SHARED = {
    "Model options": (Options, "Arguments of `jaxllm.LLM` and `jaxllm.generate`. As flags, they have dashes."),
    "Sampling options": (Sampling, "Keywords of `generate`, `chat` and `stream`, and fields of `jaxllm.Sampling`."),
}


def lines() -> Iterator[str]:
    yield "# Reference\n\n`make reference` writes this page from the declarations in the source."
    for title, (declared, text) in SHARED.items():
        yield f"\n## {title}\n\n{text}\n\n| Name | Default | Meaning |\n|---|---|---|"
        for field in dataclasses.fields(declared):
            yield _row(field.name, field.default, field.metadata["help"])
    root = click.Context(cli, info_name="jaxllm")
    for name in cli.list_commands(root):
        yield from _command(click.Context(cli.get_command(root, name), root, name))


def _command(context: click.Context) -> Iterator[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"\n## `{usage}`\n\n{' '.join(command.help.split())}"
    flags = {flag.name: flag for flag in command.params if isinstance(flag, click.Option)}
    for title, (declared, _) in SHARED.items():
        names = [field.name for field in dataclasses.fields(declared)]
        if len(missing := [name for name in names if name not in flags]) < len(names) / 2:
            exceptions = f", except `{'`, `'.join(missing)}`" if missing else ""
            yield f"\nIt takes the [{title.lower()}](#{title.lower().replace(' ', '-')}){exceptions}."
            flags = {name: flag for name, flag in flags.items() if name not in names}
    if flags:
        yield "\n| Flag | Default | Meaning |\n|---|---|---|"
    for flag in flags.values():
        text, default = re.fullmatch(r"(.*?)(?:  \[default: (.*)\])?", flag.help, re.DOTALL).groups()
        yield _row(", ".join(flag.opts), default or (flag.default if flag.show_default else None), text)


def _row(name: str, default: object, text: str) -> str:
    shown = "" if default in (None, ()) else f"`{default}`"
    return f"| `{name}` | {shown} | {text} |"


def page() -> str:
    return "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
