"""Speculative decoding: guessing a request's next tokens, so that one step can check several. See `speculator.py`."""
