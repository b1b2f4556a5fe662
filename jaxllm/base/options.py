"""How a model is loaded and run: the arguments of LLM, which are also the flags of the commands."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxllm.base.adapter_options import MAX_ADAPTER_RANK, MAX_ADAPTERS, named_adapters, picks_by_name
from jaxllm.base.declare import boolean, check_fields, integer, one_of, option, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import DATA, parse_mesh, read_axes
from jaxllm.base.splits import check_layers, check_rules

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def public_name(model: str) -> str:
    """For errors, logs and clients: a URL loses its password and its query, which may hold a signature."""
    scheme, is_url, rest = model.partition("://")
    if not is_url:
        return model
    match = re.match(r"(?:[^/?#]*@)?((?:\[[^/?#@]*\]|[^/?#@:]*)(?::\d+)?(?:/[^?#]*)?)(?:[?#]|\Z)", rest)
    return f"{scheme}://{match[1] if match else '...'}"  # a password with a / in it leaves no telling where it ends


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value)) or "\0" in text:
        raise refuse(name, "a non-empty string", value)
    return text


def _mesh(name: str, value: Any) -> Any:
    if not hasattr(value, "axis_names"):
        return str(parse_mesh(value))
    read_axes(value.shape)
    return value


def _replicas(name: str, value: Any) -> int | str:
    if isinstance(value, str) and value == "auto":
        return value
    if not re.fullmatch("[0-9]{1,4}", str(value)) or not 1 <= int(value) <= 4096:
        raise refuse(name, "auto, or an integer from 1 to 4096", value)
    return int(value)


def _counts(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [int(part) if part.strip().isdecimal() else part for part in value.split(",")]
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not value:
        raise refuse(name, "one count for each stage, such as 20,10", value)
    return tuple(integer(1)(f"each of {name}", count) for count in value)


@dataclass(frozen=True)
class Options:
    model: str = option(
        DEFAULT_MODEL,
        "A hub id, a Hugging Face folder, a GGUF file or a converted checkpoint.",
        _text,
        checks_none=True,
    )
    _: KW_ONLY
    mesh: Any = option(None, "STAGESxTENSOR, such as 2x4. By default it is chosen for the devices found.", _mesh)
    replicas: int | str | None = option(
        None,
        "Copies of the model, each on a mesh of its own; by default one. For a leader of workers, auto is as many as "
        "have ample room.",
        _replicas,
    )
    dtype: str = option(
        "auto", "auto keeps the weights as stored; float32 is float32 throughout.", one_of("auto", "float32")
    )
    quantize: str | None = option(None, "Hold the weights as int8 or int4.", one_of("int8", "int4"))
    kernels: str = option("auto", "auto, xla, native (CPU) or pallas (GPU).", one_of("auto", "xla", "native", "pallas"))
    max_context: int | None = option(
        None,
        "Most tokens in a prompt and its output. By default the model's limit, or what the KV pool holds.",
        integer(2),
        int,
    )
    kv_cache_tokens: int | None = option(
        None, "Size of the KV pool. A server sizes it from free memory; a script gets a modest one.", integer(2), int
    )
    kv_dtype: str | None = option(
        None,
        "Hold the KV cache as int8, which nearly doubles the tokens that fit, or as bfloat16 or float32. By default "
        "it is float16 on CPUs, bfloat16 on accelerators, and float32 if dtype is.",
        one_of("int8", "bfloat16", "float32"),
    )
    prefix_cache: bool = option(True, "Reuse the KV pages of prompts that start alike.", boolean, bool)
    max_running: int | None = option(
        None, "Most requests that run at once: by default 64 on CPUs, 256 on accelerators.", integer(1, 4096), int
    )
    max_step_tokens: int | None = option(
        None, "Most tokens in one step: by default 256 on CPUs, 2048 on accelerators.", integer(1, 65536), int
    )
    layers: range | None = option(None, "Load only these layers, such as 0:15, as one server of a Chain.", check_layers)
    stage_layers: Sequence[int] | None = option(None, "Layers in each stage, such as 20,10.", _counts)
    partition_rules: Any = option(
        None,
        'Logical axis to "tensor" or None, over the defaults: {"heads": None, "kv_heads": None} keeps attention whole.',
        check_rules,
        dict,
    )
    sync_dtype: str | None = option(
        None,
        "Send activations between devices as float32, bfloat16 or int8. By default, as they are.",
        one_of("float32", "bfloat16", "int8"),
    )
    links: str = option(
        "auto",
        "How devices exchange activations: native (CPUs) or xla. auto is native for CPUs in several processes.",
        one_of("auto", "native", "xla"),
    )
    threads: int | None = option(
        None, "Threads of the native kernels. By default, the cores that the process may use.", integer(1, 1024), int
    )
    revision: str | None = option(None, "The branch, tag or commit of a hub model.", _text)
    tokenizer: str | None = option(None, "A hub id or folder to take the tokenizer from.", _text)
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.", _text)
    adapter: str | None = option(
        None,
        "A PEFT LoRA folder or hub id to merge into the weights. With a prompt, it may name one of adapters.",
        _text,
    )
    adapters: Any = option(None, "A LoRA adapter that requests may name, as NAME=SOURCE.", named_adapters, Mapping)
    max_adapters: int | None = option(
        None, "Most adapters that run at once: by default 8. Others take turns.", integer(1, MAX_ADAPTERS), int
    )
    max_adapter_rank: int | None = option(
        None,
        "Make room for adapters up to this rank. By default 16, or what those in adapters need.",
        integer(1, MAX_ADAPTER_RANK),
        int,
    )
    speculate: bool = option(
        True, "Check several guessed tokens in one step, where that is faster. The text stays the same.", boolean, bool
    )
    draft_model: str | None = option(
        None, "A small model with the same tokenizer to guess with, beside lookups in the request's own text.", _text
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if picks_by_name(vars(self)):
            raise InvalidArgument(
                f"adapter is a source to merge, but {self.adapter!r} is one of adapters; name it in each request",
                param="adapter",
            )
        if self.draft_model and not self.speculate:
            raise InvalidArgument("draft_model has no use with speculate off; leave one out", param="draft_model")
        if hasattr(self.mesh, "shape") and self.replicas not in (None, size := self.mesh.shape.get(DATA, 1)):
            raise InvalidArgument(
                f"replicas is {self.replicas}, but the mesh's {DATA} axis has the size {size}; "
                f"give the mesh a {DATA} axis with one entry for each replica, and leave replicas out",
                param="replicas",
            )

    @property
    def replica_count(self) -> int:
        """Where no leader chooses it."""
        if isinstance(self.replicas, str):
            raise InvalidArgument(
                "replicas is auto, which is for a leader of workers (serve --cluster-port); give a number",
                param="replicas",
            )
        return self.mesh.shape.get(DATA, 1) if hasattr(self.mesh, "shape") else self.replicas or 1


@dataclass(frozen=True)
class Serving:
    """Marks a model as served: every shape is compiled up front, and the KV pool is sized from free memory."""

    max_queue: int | None = None
    queue_timeout: float | None = None
