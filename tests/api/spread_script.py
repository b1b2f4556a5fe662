"""A script with replicas, run by each process: spread_script.py MODEL FOLDER CASE... It writes what each case gave."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxllm
from tests.api.script import PROMPTS, SMALL, arrays, attempt, join_launch, tokens

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}


def answers(llm):
    """Of every kind of call: first those that must be equal on any mesh, then those that must be close."""
    streams = [llm.stream(prompt, max_tokens=6, seed=2, ignore_eos=True) for prompt in PROMPTS]
    streamed = [[chunk.token_ids for chunk in chunks] for chunks in zip(*streams, strict=True)]
    chosen = [completion.text for completion in llm.generate("Hello", n=3, seed=5, max_tokens=5)]
    top = llm.generate(PROMPTS, max_tokens=1, temperature=0, logprobs=2)
    exact = [tokens(llm), streamed, chosen, [list(each.top_logprobs[0]) for each in top]]
    close = [arrays(llm), arrays(llm), llm.embeddings(PROMPTS), llm.score(PROMPTS[1:])[1].logprobs]
    close.append(llm.logits(PROMPTS)[1])
    return exact, np.concatenate([np.ravel(each) for each in close]).tolist()


def use(**options):
    with jaxllm.LLM(model, **SMALL, **options) as llm:
        found = {"answers": answers(llm), "mesh": dict(llm.mesh.shape)}
        llm.generate([[5]] * 4, max_tokens=1)
        found["generated here"] = [engine.load().generated_tokens for engine in llm._engines]
        found["unseeded"] = [each.token_ids for each in llm.generate(PROMPTS, max_tokens=9, ignore_eos=True)]
        found["disagreement"] = attempt(lambda: llm.generate(PROMPTS[me % 2]))
        with llm.session() as session:
            session.forward([5] * 120)
            found["long session"] = attempt(lambda: session.forward([5] * 120))
        found["in its pages"] = len(llm.generate([PROMPTS[1]] * 8, max_tokens=1))
        everywhere = NamedSharding(llm.mesh, PartitionSpec(llm.mesh.axis_names))
        zeros = jax.make_array_from_callback((72,), everywhere, np.zeros(72, np.float32).__getitem__)
        llm.load_weights({"model.norm.weight": zeros})
        found["new weights"] = [each.token_ids for each in llm.generate([[5]] * 4, max_tokens=1, temperature=0)]
    return found | {"closed": attempt(lambda: llm.generate([5]))}


def string():
    return use(mesh="1x2", replicas=2)


def own_mesh():
    return use(mesh=jax.make_mesh((jax.device_count(),), ("data",)))


def no_mesh():
    return use(replicas=2)


def tools():
    with jaxllm.LLM(model, replicas=2, dtype="float32", max_step_tokens=256) as llm:
        answer = llm.chat([{"role": "user", "content": "Hi"}], tools=[TOOL], tool_choice="required", seed=1)
        return answer.tool_calls[0].name


def gradients(llm=None):
    llm = llm or jaxllm.LLM(model, replicas=2, **SMALL)
    x = llm.embed(PROMPTS[2])
    return np.stack(llm.backward([x, x], [x, -x])).tolist()


def failing():
    """Only the second replica gets the token whose embedding is NaN."""
    with jaxllm.LLM(Path(sys.argv[2], "broken"), replicas=2, **SMALL) as llm:
        return [attempt(lambda last=last: len(llm.generate([[5], [last]], max_tokens=1))) for last in (7, 6)]


def crossed():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, -1)), ("model", "data"))
    return attempt(lambda: jaxllm.LLM(model, mesh=mesh))


def uneven():
    return attempt(lambda: jaxllm.LLM(model, replicas=3))


def unlike():
    return attempt(lambda: jaxllm.LLM(model, replicas=2, quantize=[None, "int8"][me]))


if __name__ == "__main__":
    join_launch()
    model, me = sys.argv[1], int(os.environ["OMPI_COMM_WORLD_RANK"])
    Path(sys.argv[2], f"{me}.json").write_text(json.dumps({case: globals()[case]() for case in sys.argv[3:]}))
