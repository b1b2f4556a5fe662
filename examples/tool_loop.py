"""Let a model call a function, and answer from its result: python examples/tool_loop.py [MODEL]

The default model is a 3.4 GB download. Smaller ones seldom know what to do with a tool.
"""

import json
import sys

import jaxllm

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
STOCK = {"lamps": 42, "chairs": 0, "bicycles": 7}
TOOL = {
    "name": "count_stock",
    "description": "How many of a product are in the warehouse.",
    "parameters": {
        "type": "object",
        "properties": {"product": {"enum": list(STOCK)}},
        "required": ["product"],
        "additionalProperties": False,
    },
    "strict": True,  # so that the arguments always fit
}


def count_stock(product):
    return {"product": product, "in_stock": STOCK[product]}


messages = [{"role": "user", "content": "How many lamps do we have?"}]
with jaxllm.LLM(MODEL, quantize="int8") as llm:
    for turn in range(4):
        choice = "auto" if turn else "count_stock"  # look something up before answering
        answer = llm.chat(messages, tools=[TOOL], tool_choice=choice, temperature=0, max_tokens=200)
        messages.append(answer.message)
        if answer.finish_reason != "tool_calls":
            break
        for call in answer.tool_calls:
            result = count_stock(**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
print(answer.text)
