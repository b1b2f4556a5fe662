"""Finds OpenSSL's libcrypto for the native links. The copy inside `cryptography` exports no functions."""

import contextlib
import ctypes
import functools
from importlib.util import find_spec

from jaxllm.base.errors import InvalidArgument

# In the order of cipher.h.
_FUNCTIONS = (
    *("EVP_CIPHER_CTX_new", "EVP_CIPHER_CTX_free", "EVP_CIPHER_CTX_ctrl", "EVP_aes_256_gcm"),
    *("EVP_CipherInit_ex", "EVP_CipherUpdate", "EVP_CipherFinal_ex"),
)
# Each with its version: macOS aborts a process that loads the one without.
_NAMES = ("libcrypto.so.4", "libcrypto.so.3", "libcrypto.so.1.1", "libcrypto.3.dylib")


@functools.cache
def functions() -> ctypes.Array:
    """Their addresses, for `jaxllm_links_encrypt`."""
    for place in _places():
        with contextlib.suppress(OSError, AttributeError):
            found = ctypes.CDLL(place)
            addresses = (ctypes.cast(getattr(found, name), ctypes.c_void_p) for name in _FUNCTIONS)
            return (ctypes.c_void_p * len(_FUNCTIONS))(*addresses)
    raise InvalidArgument(
        "with a cluster token the native links need OpenSSL's libcrypto, which neither this Python nor the system has; "
        "install OpenSSL 3 (libssl3 on Debian), or use links='xla', which is not encrypted"
    )


def is_there() -> bool:
    with contextlib.suppress(InvalidArgument):
        return bool(functions())
    return False


def _places() -> list[str]:
    """Python's own comes first. A search of its ssl module includes the libraries that the module loads."""
    spec = find_spec("_ssl")
    return [*([spec.origin] if spec and spec.has_location and spec.origin else []), *_NAMES]
