"""Tasks that go wrong in each way that one can."""

import ctypes
import logging
import os
import time
from pathlib import Path


def pid():
    print("not an answer", flush=True)
    return {"pid": os.getpid()}


def segfault():
    ctypes.string_at(1)


def hang():
    time.sleep(600)


def refuse():
    logging.getLogger("jaxllm.kernels").warning("a kernel gave way")
    raise ValueError(f"cannot read {Path.home()}/notes/a.txt with {os.environ.get('HF_TOKEN')}")
