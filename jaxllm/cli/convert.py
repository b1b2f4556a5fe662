"""jaxllm convert: write a model as a checkpoint that any mesh restores."""

import logging
import os
from pathlib import Path

import click

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import public_name
from jaxllm.cli.flags import flags
from jaxllm.kernels.formats import QUANTIZED
from jaxllm.models.importing import Imports, import_architectures
from jaxllm.weights.gguf.naming import stem
from jaxllm.weights.locate import open_source


@click.command("convert")
@click.argument("arguments", nargs=-1, metavar="MODEL [DIR]")
@click.option("--model", help="A hub id, a folder or a checkpoint, in place of MODEL.")
@click.option(
    "--quantize", type=click.Choice([format.name for format in QUANTIZED]), help="Store the matrices in this format."
)
@click.option(
    "--calibrate", is_flag=True, help="Choose int4's levels with the layers' real inputs in view. Slower, and closer."
)
@click.option(
    "--calibration-text", metavar="FILE", help="Calibrate on this text, in place of one that the model writes."
)
@click.option("--revision", help="The branch, tag or commit of a hub model.")
@flags(Imports)
def command(
    arguments: tuple[str, ...],
    model: str | None,
    quantize: str | None,
    calibrate: bool,
    calibration_text: str | None,
    revision: str | None,
    import_: tuple[str, ...],
) -> None:
    """Write MODEL as an orbax checkpoint in DIR (default: checkpoints/<name>)."""
    given = arguments if model is None else (model, *arguments)
    if len(given) not in (1, 2):
        raise click.UsageError("give one model, and at most one folder to write")
    if given[1:] and "://" in given[1]:
        raise InvalidArgument(f"cannot write to {public_name(given[1])}; convert into a local folder, then upload that")
    text = None if calibration_text is None else Path(os.path.expanduser(calibration_text))
    if (calibrate or text) and quantize != "int4":
        found = f"{quantize} is close to exact as it is, so leave one of them out" if quantize else "add that"
        raise InvalidArgument(f"{'--calibration-text' if text else '--calibrate'} needs --quantize int4; {found}")
    source = open_source(given[0], revision)
    directory = Path(os.path.expanduser(given[1])) if given[1:] else Path("checkpoints", _short_name(source.name))

    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # orbax starts JAX, which would take an accelerator's memory
    import_architectures(import_)
    from jaxllm.weights.convert import convert

    logging.getLogger("absl").setLevel(logging.ERROR)  # orbax warns of features that this format does not use
    if calibrate or text:
        from jaxllm.calibration.calibrate import Calibration

        convert(source, directory, quantize, Calibration(source, text))
    else:
        convert(source, directory, quantize)
    size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    click.echo(f"Wrote {directory} ({size / 1e6:,.1f} MB)")


def _short_name(model: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        return path.parent.parent.name.rpartition("--")[2]  # the folder itself is named for a commit
    return stem(path.name)
