"""vLLM's routes that add and remove an adapter."""

from pydantic import Field

from jaxllm.serve.fields import Fields


class UnloadBody(Fields):
    lora_name: str = Field(description="a string")


class LoadBody(UnloadBody):
    lora_path: str = Field(description="a string")
