"""The routes that only tokenize: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

from typing import Any

from pydantic import Field

from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.intake import Intake
from jaxllm.serve.dialects.anthropic_request import MessagesBody
from jaxllm.serve.dialects.openai_request import ChatBody, Conversation, Ids
from jaxllm.serve.fields import Fields, Flag


class TokenizeBody(ChatBody):
    """Takes the body of a chat request as it is, or a plain prompt."""

    unsupported = {
        name: values for name, values in ChatBody.unsupported.items() if name not in ("prompt", "add_special_tokens")
    }

    spellings = (*ChatBody.spellings, "add_special_tokens", "return_token_strs")

    prompt: str | None = Field(None, description="a string")
    messages: Conversation = Field(default_factory=list)
    add_special_tokens: Flag = True
    return_token_strs: Flag = False

    def answer(self, intake: Intake) -> dict[str, Any]:
        if (self.prompt is None) == (not self.messages):
            raise InvalidArgument("give either prompt or messages", param="prompt")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise InvalidArgument(
                "a chat template writes its own special tokens; leave add_special_tokens out",
                param="add_special_tokens",
            )
        with self.in_its_own_terms():
            ask, text = self.ask(), self.messages if self.prompt is None else self.prompt
            ids = intake.tokenize(text, self.add_special_tokens, ask.template_kwargs, ask.tools)
        assert intake.tokenizer
        spell = intake.tokenizer.token_bytes
        strings = [spell(token).decode(errors="backslashreplace") for token in ids] if self.return_token_strs else None
        return {"count": len(ids), "max_model_len": intake.max_context, "tokens": ids, "token_strs": strings}


class DetokenizeBody(Fields):
    model: str = Field("", description="a string")
    adapter: str | None = Field(None, description="a string")
    tokens: Ids = Field(description="a list of token ids")

    def answer(self, intake: Intake) -> dict[str, Any]:
        return {"prompt": intake.detokenize(intake.token_ids(self.tokens, "tokens"))}


class CountTokensBody(MessagesBody):
    def answer(self, intake: Intake) -> dict[str, Any]:
        with self.in_its_own_terms():
            ask = self.ask()
            return {"input_tokens": len(intake.tokenize(ask.prompts[0], False, ask.template_kwargs, ask.tools))}
