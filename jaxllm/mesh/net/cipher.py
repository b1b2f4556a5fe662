"""Seals and opens the records of one direction of a connection, with AES-256-GCM.

A record is its ciphertext and a tag. Its nonce is its number, which each side counts and neither sends, so a record
opens only in its own place. Nonces and the change of keys are as in the Noise Protocol Framework's AESGCM.
`kernels/native/src/cipher.h` is the same for the native links.
"""

import itertools

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_BYTES, TAG_BYTES = 32, 16
RECORDS_PER_KEY = 4096  # so that no key comes near the amount that GCM can protect, however long a connection lasts

_LAST_NONCE = (2**64 - 1).to_bytes(12)  # no record has it


class Cipher:
    """One thread at a time may use it, and either to seal or to open."""

    def __init__(self, key: bytes) -> None:
        self._aead, self._numbers = AESGCM(key), itertools.count()

    def seal(self, data: memoryview, room: memoryview) -> int:
        """Write the record at the start of `room`, and return its size."""
        nonce = self._next_nonce()
        return self._aead.encrypt_into(nonce, data, None, room[: len(data) + TAG_BYTES])

    def open(self, record: memoryview, data: memoryview) -> bool:
        """Fill `data`, and return whether this is the record that was due."""
        nonce = self._next_nonce()
        try:
            self._aead.decrypt_into(nonce, record, None, data)
        except InvalidTag:
            return False
        return True

    def _next_nonce(self) -> bytes:
        if (number := next(self._numbers)) and not number % RECORDS_PER_KEY:
            self._aead = AESGCM(self._aead.encrypt(_LAST_NONCE, bytes(KEY_BYTES), None)[:KEY_BYTES])
        return number.to_bytes(12)
