"""Turn notes into records that always fit a pydantic model: python examples/extract.py [MODEL]"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import jaxllm

NOTES = [
    "Order from Ana Costa: 3 bicycles, to be shipped to Lisbon. It is urgent.",
    "No hurry with this one. Tom Berg in Oslo would like 12 lamps.",
]


class Order(BaseModel, extra="forbid"):
    customer: str = Field(max_length=30)
    city: str = Field(max_length=30)
    product: Literal["bicycles", "lamps", "chairs"]
    quantity: int = Field(ge=1, le=999)


# The schema shapes the answer, but the model never sees it. So the prompt says what is wanted.
TASK = f"Extract the order as JSON, with the keys {', '.join(Order.model_fields)}."

with jaxllm.LLM(*sys.argv[1:2]) as llm:
    conversations = [[{"role": "user", "content": f"{TASK}\n\n{note}"}] for note in NOTES]
    answers = llm.chat(conversations, json_schema=Order, temperature=0)

orders = [Order.model_validate_json(answer.text) for answer in answers]
print(*orders, sep="\n")
