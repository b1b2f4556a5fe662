"""What a LoRA adapter's adapter_config.json says of its tensors. Every setting is used, refused or known to be idle."""

import logging
import math
import os
import re

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import Settings
from jaxllm.weights.folder import Folder
from jaxllm.weights.locate import open_folder

log = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
MERGE = "merge it with peft's merge_and_unload(), and load the result as the model"

USED = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "init_lora_weights", "ensure_weight_tying"),
    "target_parameters",
)
# Under these an adapter is more than a low-rank change to the original weights, or holds tensors of other kinds.
REFUSED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("trainable_token_indices", "use_bdlora", "use_qalora", "velora_config"),
)
IDLE = (
    # Notes on where it came from.
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    # These act in training alone, or only with a setting that is refused.
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    # The saved tensors, or the model's layers, say the same.
    *("bias", "fan_in_fan_out", "layers_pattern", "modules_to_save"),
    *("enable_lora", "merge_weights"),  # from before peft 0.3
)
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")  # values of init_lora_weights


def open_adapter(adapter: str | os.PathLike | Folder) -> Folder:
    try:
        folder = adapter if isinstance(adapter, Folder) else open_folder(adapter)
        found = folder.file(CONFIG)
    except InvalidArgument as error:
        raise InvalidArgument("cannot open the adapter: " + str(error).replace("model must be", "it must be")) from None
    if not found:
        raise InvalidArgument(f"adapter {folder.name} has no {CONFIG}; give a folder from peft's save_pretrained()")
    return folder


class AdapterConfig:
    """A `module` is a layer's name in the adapter's file, such as model.layers.0.self_attn.q_proj."""

    def __init__(self, folder: Folder) -> None:
        self._settings = settings = Settings.read(folder.file(CONFIG))
        if (kind := settings.text("peft_type")).upper() != "LORA":
            raise settings.error(f"peft_type is {kind!r:.40}, and only LORA is supported; {MERGE}")
        for key in REFUSED:
            if settings.values.get(key):
                raise settings.error(f"{key} is set, which is not supported; {MERGE}")
        parameters = settings.get("target_parameters", [], list, "a list of parameters")
        if others := [name for name in parameters if not str(name).endswith(".weight")]:
            raise settings.error(f"target_parameters has {others[0]!r:.60}, and experts cannot be adapted; {MERGE}")
        self._routers = tuple(f".{name.removesuffix('.weight')}" for name in parameters)  # peft names those this way
        start = settings.values.get("init_lora_weights")
        if start and str(start).lower() not in _PLAIN_STARTS:
            raise settings.error(
                f"init_lora_weights is {start!r:.40}, which is unknown or changes the original weights too; {MERGE}"
            )
        if unknown := [key for key, value in settings.values.items() if value and key not in (*USED, *REFUSED, *IDLE)]:
            log.warning("%s sets %.200s, which jaxllm does not know or apply", settings.origin, ", ".join(unknown))

    def scale(self, module: str) -> float:
        rank = self._for_module(module, "r", "rank_pattern")
        divisor = math.sqrt(rank) if self._settings.flag("use_rslora", False) else rank
        return self._for_module(module, "lora_alpha", "alpha_pattern") / divisor

    def check_factors(self, module: str, rank: int, dora: bool, is_head: bool) -> None:
        """Refuse a module's A and B where peft would leave them out, or read them in another way."""
        settings = self._settings
        if rank != (stated := self._for_module(module, "r", "rank_pattern")):
            raise self._mismatch(f"r and rank_pattern give {module} the rank {stated:g}, but its tensors have {rank}")
        if dora != settings.flag("use_dora", False):
            raise self._mismatch(
                f"use_dora is {str(not dora).lower()}, but {module} has {'a' if dora else 'no'} magnitude"
            )
        follows_embedding = is_head and settings.flag("ensure_weight_tying", False)
        if not follows_embedding and (key := self._excluded_by(module)):
            raise self._mismatch(f"{key} leaves out {module}, which the adapter has tensors for")

    def check_bias(self, module: str) -> None:
        if not self._settings.flag("lora_bias", False):
            raise self._mismatch(f"lora_bias is false, but {module} has a bias on its lora_B")

    def _mismatch(self, problem: str) -> InvalidArgument:
        return self._settings.error(f"{problem}; use the {CONFIG} that was saved with the tensors")

    def _excluded_by(self, module: str) -> str | None:
        if f".{module}".endswith(self._routers):
            return None
        settings = self._settings
        targets = settings.values.get("target_modules")  # without any, peft has a list for each architecture
        if targets and str(targets).lower() != "all-linear" and not self._names("target_modules", module):
            return "target_modules"
        if self._names("exclude_modules", module):
            return "exclude_modules"
        given = settings.get("layers_to_transform", [], (int, list), "a layer's number or a list of them")
        layers, layer = given if isinstance(given, list) else [given], re.search(r"\.(\d+)\.", module)
        named_in_full = isinstance(targets, list) and module in targets
        if layers and not named_in_full and not (layer and int(layer[1]) in layers):
            return "layers_to_transform"
        return None

    def _names(self, key: str, module: str) -> bool:
        names = self._settings.get(key, [], (str, list), "a list of modules or a regular expression")
        if isinstance(names, str):
            return self._matches(key, names, module)
        dot = "" if key == "target_modules" else "."  # early versions of peft let a target be part of a layer's name
        return any(f".{module}".endswith(f"{dot}{name}") for name in names)

    def _for_module(self, module: str, key: str, exceptions: str) -> float:
        patterns = self._settings.section(exceptions)
        for pattern in patterns.values:
            if self._matches(exceptions, rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern)
        return self._settings.number(key, 8)

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, module))
        except (re.error, OverflowError, RecursionError) as error:
            raise self._settings.error(f"{key} holds a regular expression that is not valid ({error})") from None
