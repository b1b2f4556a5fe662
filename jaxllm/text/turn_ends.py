"""The tokens that end the assistant's turn. A model's configs do not always name them all."""

from jaxllm.text.harmony import CALL, RETURN, speaks_harmony
from jaxllm.text.tokenizer import Tokenizer

_TURN_ENDS = ("<end_of_turn>", "<|end|>")  # Gemma's and Phi's, whose `eos_token` is another


def turn_ends(tokenizer: Tokenizer) -> list[int]:
    """In the harmony format, `<|end|>` only parts the messages of one turn."""
    named = (RETURN, CALL) if speaks_harmony(tokenizer) else filter(tokenizer.template.mentions, _TURN_ENDS)
    return [token for token in (tokenizer.eos_token_id, *map(tokenizer.added_ids.get, named)) if token is not None]
