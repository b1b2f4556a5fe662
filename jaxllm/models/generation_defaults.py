"""The settings for transformers' generate() that a model ships with.

How tokens are chosen is up to each request, whose defaults are the same for every model. So these are not applied, and
those that would have changed the choice are named at start-up.
"""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from jaxllm.base.jsonfile import Settings

log = logging.getLogger(__name__)

# Each changes which tokens are chosen, unless it is empty, zero or has the value here.
NEUTRAL = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("guidance_scale", "num_beams", "num_return_sequences"), 1),
    "top_k": 50,  # which old versions wrote into every file
    **dict.fromkeys(("min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("min_length", "min_new_tokens", "token_healing", "watermarking_config")),
}


def warn_of_generation_defaults(file: Callable[[str], Path | None]) -> None:
    settings = Settings.read(file("generation_config.json") or file("config.json"))  # where older models keep them
    found = [
        f"{key}={json.dumps(value):.40}"
        for key, neutral in NEUTRAL.items()
        if (value := settings.values.get(key)) and value != neutral
    ]
    if found:
        log.warning(
            "%s has %s, which jaxllm does not apply; set the sampling options in each request",
            *(settings.origin, ", ".join(found)),
        )
