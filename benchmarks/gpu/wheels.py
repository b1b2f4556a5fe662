"""Gather the wheels that a machine with no network may lack. Run it where jaxllm is installed, and send them along."""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".gpu-wheels"
# What any machine for JAX and transformers has, and is too large to send.
THERE = "jax numpy scipy ml-dtypes flax orbax-checkpoint tensorstore huggingface-hub tokenizers safetensors"
_GLIBC = range(17, 36)  # pip matches each exactly. Ubuntu 22.04 has 2.35


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu prepare", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version; by default %(default)s")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"], help="by default %(default)s")
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="NAME", help=f"packages that it has, beside {THERE}"
    )
    parser.add_argument("--mib", type=float, default=48, help="the most that may be sent; by default %(default)s")
    args = parser.parse_args(arguments)
    pins = needed(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], args.without)
    platforms = [f"--platform=manylinux{glibc}_{args.processor}" for glibc in (2014, *(f"_2_{n}" for n in _GLIBC))]
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={args.python}", f"--dest={scratch}"]
        if subprocess.run([sys.executable, "-m", "pip", "download", *flags, *platforms, *pins]).returncode:
            raise SystemExit(f"pip could not get the wheels, so {FOLDER.name} is as it was")
        sizes = {wheel.name: wheel.stat().st_size / 2**20 for wheel in Path(scratch).iterdir()}
        if (total := sum(sizes.values())) > args.mib:
            raise SystemExit(
                f"the wheels take {total:.1f} MiB, of which {max(sizes, key=sizes.get)} is the largest, but --mib is "
                f"{args.mib:g}; raise it, or name in --without what the machine has"
            )
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(scratch, FOLDER)
    print(f"{FOLDER.name} holds {len(sizes)} wheels, {total:.1f} MiB. Git ignores it: send it with the checkout.")
    return 0


def needed(requirements: Iterable[str], without: Iterable[str] = ()) -> list[str]:
    """Those requirements and theirs, at the versions that are installed here."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    seen, left, pins = set(map(canonicalize_name, [*THERE.split(), *without])), list(requirements), []
    while left:
        wanted = Requirement(left.pop())
        name = canonicalize_name(wanted.name)
        if name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(name)
            try:
                pins.append(f"{name}=={metadata.version(name)}")
            except metadata.PackageNotFoundError:
                raise SystemExit(f"{name} is not installed here; run `pip install -e .` first") from None
            left += metadata.requires(name) or ()
    return sorted(pins)


@contextlib.contextmanager
def in_reach(folder: Path = FOLDER) -> Iterator[None]:
    """Nothing is installed, and they come last on the path: a package that the machine has is the one used."""
    with tempfile.TemporaryDirectory(prefix="jaxllm-wheels-") as unpacked:
        for wheel in folder.glob("*.whl"):
            try:
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(unpacked)
            except zipfile.BadZipFile:
                raise SystemExit(f"{wheel} is damaged; prepare and send the wheels again") from None
        sys.path.append(unpacked)
        try:
            yield
        finally:
            sys.path.remove(unpacked)
