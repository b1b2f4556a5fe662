"""generate(): one call, for scripts that do not want to hold an LLM."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from jaxllm.api.llm import LLM
from jaxllm.api.lockstep import collective_call
from jaxllm.api.prompts import answers_each, samplings, split_prompts
from jaxllm.base.adapter_options import picks_by_name
from jaxllm.base.options import Options
from jaxllm.mesh.hosts import all_hosts
from jaxllm.models.registry import REGISTERED

_lock = threading.Lock()
_loaded: dict[Options, LLM] = {}  # at most one


def generate(
    prompt: Any, *, sampling: Any = None, n: int | None = None, progress: bool | None = None, **options: Any
) -> Any:
    """Like `LLM(...).generate(...)`, with the options of both. The last model stays loaded until `unload`."""
    arguments = {"prompt": prompt, "sampling": sampling, "n": n, **options, "having a model loaded": bool(_loaded)}
    with collective_call(all_hosts(options.get("mesh"), options.get("replicas")), "generate", arguments):
        return _generate(prompt, sampling, n, progress, options)


def _generate(prompt: Any, sampling: Any, n: int | None, progress: bool | None, options: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(Options)} - ({"adapter"} if picks_by_name(options) else set())
    model_options = {name: options.pop(name) for name in list(options) if name in names}
    key = Options(**model_options)
    checked = samplings(len(split_prompts(prompt)[0]), sampling, options, answers_each(n))  # before a slow load
    with _lock:
        if key not in _loaded or _outdated(_loaded[key]):
            _loaded.clear()  # which closes the old model, once no other thread is using it
            _loaded[key] = LLM(**model_options)
        else:
            for name, source in key.adapters or ():
                if isinstance(source, Mapping):  # whose arrays may have been trained in place
                    _loaded[key].add_adapter(name, source)
        llm = _loaded[key]
    return llm.generate(prompt, sampling=checked, n=n, progress=progress)


def _outdated(llm: LLM) -> bool:
    """Whether its architecture has been registered anew."""
    return llm.config.user_code is not REGISTERED.get(llm.config.model_type)


def unload() -> None:
    """Free the model that `generate` keeps."""
    with _lock:
        _loaded.clear()
