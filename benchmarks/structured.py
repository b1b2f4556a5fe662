"""What a JSON schema costs, as a share of the same model's free rate: python -m benchmarks.structured

Every answer has the same length: the schemas ask for more items than fit, and the free side ignores end tokens.
"""

import argparse
import sys
import time
from functools import partial

import jaxllm
from benchmarks.models import FORMATS, MODELS, load
from benchmarks.pairs import Ratio, in_turn
from benchmarks.processes import answer

TOPICS = ["chemists", "poets", "sailors", "painters", "pilots", "farmers", "judges", "actors", "bakers", "divers"]
TOPICS += ["nurses", "miners", "dancers", "tailors", "singers", "clerks"]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string"},
        "retired": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "retired"],
    "additionalProperties": False,
}
KINDS = {
    "records": ("Invent some {}, as a JSON list with each one's name, age, city and whether they are retired.", PERSON),
    "prose": ("Write a JSON list of long paragraphs about {}.", {"type": "string"}),
}


def compare(llm: jaxllm.LLM, kind: str, streams: int, tokens: int, rounds: int) -> Ratio:
    request, items = KINDS[kind]
    prompts, options = [request.format(topic) for topic in TOPICS[:streams]], {"max_tokens": tokens, "temperature": 0}

    def measure(**own: object) -> float:
        found = answer(llm, prompts, options | own)
        assert all(len(ids) == tokens for ids in found.token_ids)
        return found.rate

    schema = {"type": "array", "items": items, "minItems": tokens}
    sides = {"schema": partial(measure, json_schema=schema), "free": partial(measure, ignore_eos=True)}
    return Ratio.of(*in_turn(sides, rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="360m")
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with load(arguments.model, arguments.format, kv_cache_tokens=4096) as llm:
        llm._runner.compile_all()
        for title, schema in ("The first schema", {"type": "object"}), ("A new one", PERSON), ("The same", PERSON):
            start = time.perf_counter()
            llm._engine.intake.generation("Hi", jaxllm.Sampling(json_schema=schema))
            print(f"{title} is ready in {1000 * (time.perf_counter() - start):.1f} ms")
        for streams in (1, len(TOPICS)):
            for kind in KINDS:
                ratio = compare(llm, kind, streams, arguments.tokens, arguments.rounds)
                print(f"{streams} of {kind}: {ratio} of {ratio.second:.1f} tokens/s")


if __name__ == "__main__":
    main()
