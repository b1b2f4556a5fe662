"""Takes out of a report's free text what would tell of its user: secrets, names, addresses and folders."""

import contextlib
import getpass
import os
import platform
import re
import sys
from pathlib import Path

_PRIVATE = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|ADDRESS|COORDINATOR|PROXY", re.IGNORECASE)
_ADDRESSES = r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f:]*\]:\d+|\b[\w-]+(?:\.[\w-]+){2,}:\d+"
_PLACES = re.compile(rf"\w+://\S+|{_ADDRESSES}|\b(?:GPU|MIG)-[0-9a-f-]{{8,}}")
_FOLDERS = re.compile(r"(?<![\w.>)\]])~?(?:/[^\s/\"',:]+)+/")
_PACKAGE = re.compile(r".*/((?:jaxllm|jax|jaxlib|flax)/.*)")


def scrub(text: str) -> str:
    """A path keeps its last part, or its place in one of the packages."""
    for name, value in os.environ.items():
        if _PRIVATE.search(name) and len(value) >= 6:
            text = text.replace(value, "<hidden>")
    for folder in (sys.prefix, *sys.path):  # in a traceback. A space would end the path
        text = text.replace(folder, folder.replace(" ", "_"))
    names = [platform.node(), platform.node().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name or home
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"{re.escape(home)}\b", "~", text)
        names.append(getpass.getuser())
    text = _PLACES.sub("<hidden>", text)
    text = _FOLDERS.sub(lambda path: ".../" + (own[1] if (own := _PACKAGE.match(path[0])) else ""), text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<hidden>", text)
    return text


def scrub_setting(name: str, value: str) -> str:
    return "<hidden>" if _PRIVATE.search(name) else scrub(value)
