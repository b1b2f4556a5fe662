"""llama.cpp through its C API, so that Python costs it one call and one argmax a step."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as api
import numpy as np

MAX_BATCH = 2048


@api.llama_log_callback
def _discard(level: int, text: bytes, data: object) -> None:
    pass


api.llama_log_set(_discard, ctypes.c_void_p())
api.llama_backend_init()


def quantize_file(source: Path, target: Path, kind: str) -> None:
    """What `llama-quantize SOURCE TARGET KIND` does."""
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


class Model:
    def __init__(self, path: Path) -> None:
        settings = api.llama_model_default_params()
        settings.n_gpu_layers = 0
        self.handle = api.llama_model_load_from_file(os.fsencode(path), settings)
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not load {path}; delete it to have it made again")
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))

    def tokenize(self, text: str) -> list[int]:
        data, vocab = text.encode(), api.llama_model_get_vocab(self.handle)
        ids = (api.llama_token * (len(data) + 2))()
        return ids[: api.llama_tokenize(vocab, data, len(data), ids, len(ids), True, True)]

    def close(self) -> None:
        api.llama_model_free(self.handle)


class Context:
    """A KV cache for `streams` sequences of `length` tokens, with one choice of llama.cpp's settings."""

    def __init__(
        self,
        model: Model,
        threads: int,
        streams: int,
        length: int,
        flash_attention: bool = False,
        ubatch: int = 512,
        unified_kv: bool = False,
    ) -> None:
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = streams * (length + -length % 256), streams
        settings.n_batch, settings.n_ubatch, settings.kv_unified = MAX_BATCH, ubatch, unified_kv
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._model, self._handle = model, api.llama_init_from_model(model.handle, settings)
        if not self._handle:
            raise RuntimeError("llama.cpp could not make a context")
        self._batch = batch = api.llama_batch_init(MAX_BATCH, 0, 1)
        self._tokens, self._positions, self._wanted, counts = (
            np.ctypeslib.as_array(field, (MAX_BATCH,))
            for field in (batch.token, batch.pos, batch.logits, batch.n_seq_id)
        )
        counts[:] = 1
        self._sequences: list[int] = []

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self._handle)

    def generate(self, prompts: Sequence[Sequence[int]], count: int, cached: int = 0) -> np.ndarray:
        """Greedy tokens [streams, count] for prompts of one length, whose first `cached` tokens are in the cache."""
        api.llama_memory_seq_rm(api.llama_get_memory(self._handle), -1, cached, -1)
        tokens, position, chosen = np.array(prompts)[:, cached:], cached, []
        while tokens.size > MAX_BATCH:
            piece, tokens = np.hsplit(tokens, [MAX_BATCH // len(tokens)])
            self._decode(piece, position, every=False)
            position += piece.shape[1]
        for _ in range(count):
            logits = self._decode(tokens, position, every=False)
            position += tokens.shape[1]
            tokens = logits.argmax(axis=1)[:, None]
            chosen.append(tokens)
        return np.hstack(chosen)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        api.llama_memory_clear(api.llama_get_memory(self._handle), False)
        return self._decode(np.array([ids]), 0, every=True).copy()

    def _decode(self, tokens: np.ndarray, position: int, every: bool) -> np.ndarray:
        streams, length = tokens.shape
        size = self._batch.n_tokens = tokens.size
        self._tokens[:size] = tokens.ravel()
        self._positions[:size].reshape(tokens.shape)[:] = np.arange(position, position + length)
        self._wanted[:size] = every
        self._wanted[length - 1 : size : length] = True
        if (sequences := np.arange(streams).repeat(length).tolist()) != self._sequences:
            self._sequences = sequences
            for index, sequence in enumerate(sequences):
                self._batch.seq_id[index][0] = sequence
        if status := api.llama_decode(self._handle, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = (size if every else streams, self._model.vocab_size)
        return np.ctypeslib.as_array(api.llama_get_logits(self._handle), shape)
