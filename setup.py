"""Builds the native CPU kernels. Without a compiler the install goes on, and jaxllm uses its XLA kernels."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = "jaxllm/kernels/native/src"
# Multiply-adds fuse only where the source says so, which keeps a token's result the same in tiles of every size.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread", "-w"]


class BuildInParallel(build_ext):
    """setuptools compiles an extension's files one by one, and each instruction set takes a while."""

    def build_extension(self, extension: Extension) -> None:
        compile_some = self.compiler.compile

        def compile_all(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
                return list(pool.map(lambda source: compile_some([source], **options)[0], sources))

        self.compiler.compile = compile_all
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            "jaxllm.kernels.native._library",
            sources=sorted(glob(f"{SOURCE}/*.cc")),
            depends=sorted(glob(f"{SOURCE}/*.h")),
            include_dirs=[str(Path(find_spec("jaxlib").origin).with_name("include"))],
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
            optional=True,
            py_limited_api=True,  # it is loaded with ctypes and uses nothing of Python's
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
