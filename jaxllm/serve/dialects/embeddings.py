"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from jaxllm.api.prompts import split_prompts
from jaxllm.base.abandon import check_abandoned
from jaxllm.base.declare import refuse
from jaxllm.engine.embedding import Embedding, unit_length
from jaxllm.engine.intake import Intake
from jaxllm.serve.dialects.openai_request import Ids
from jaxllm.serve.dialects.writing import pieces
from jaxllm.serve.fields import Fields, Flag, integer_field

MAX_INPUTS = 2048


class EmbeddingsBody(Fields):
    unsupported = {
        **dict.fromkeys(("add_special_tokens", "use_activation"), (True,)),
        **{"truncate_prompt_tokens": (), "embed_dtype": ("float32",), "endianness": ("native", "little")},
    }
    spellings = ("dimensions", "encoding_format", "pooling", "normalize")

    model: str = Field("", description="a string")
    adapter: str | None = Field(None, description="a string")
    input: str | Ids | Annotated[list[str | Ids], Field(fail_fast=True, max_length=MAX_INPUTS)] = Field(
        union_mode="left_to_right",
        description=f"a string, a list of token ids, or a list of up to {MAX_INPUTS} of either",
    )
    encoding_format: Literal["float", "base64"] = Field("float", description='"float" or "base64"')
    dimensions: int | None = integer_field(None, 1)
    pooling: str | None = Field(None, description="a string")
    normalize: Flag = True

    def prompts(self) -> list[Any]:
        return split_prompts(self.input)[0]

    def embeddings(self, intake: Intake) -> Iterator[Embedding]:
        self._check_dimensions(intake.config.hidden_size)
        for prompt in self.prompts():
            check_abandoned()
            yield Embedding(intake, prompt, self.pooling, self.normalize, "input", self.adapter)

    def reply(self, vectors: Sequence[np.ndarray], tokens: int, model: str) -> bytes:
        self._check_dimensions(len(vectors[0]))
        data = ({"object": "embedding", "index": i, "embedding": self._written(one)} for i, one in enumerate(vectors))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return b"".join(pieces({"object": "list", "model": model, "data": data, "usage": usage}))

    def _written(self, vector: np.ndarray) -> list[float] | str:
        if self.dimensions:
            vector = unit_length(vector[: self.dimensions]) if self.normalize else vector[: self.dimensions]
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def _check_dimensions(self, width: int) -> None:
        if (self.dimensions or 0) > width:
            raise refuse("dimensions", f"at most the model's {width}", self.dimensions)
