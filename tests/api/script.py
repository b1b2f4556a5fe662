"""A research script, run by each process: script.py FOLDER CASE... It writes what each case gave, or its error."""

import contextlib
import io
import json
import os
import runpy
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils
from safetensors.numpy import load_file

import jaxllm
from jaxllm.mesh.net.survey import Link
from jaxllm.planning.speed import Pace
from tests.tiny import random_ids

SMALL = {"dtype": "float32", "max_step_tokens": 4, "kv_cache_tokens": 128}
PROMPTS = [random_ids(length, length) for length in (1, 19, 6)]
PATTERN = r"[0-9]{2} (fox|dog), [A-Z]"


def join_launch():
    """With explicit values, so that JAX looks for no cluster."""
    count, index = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("SIZE", "RANK"))
    address = os.environ["JAX_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(address, count, index, cluster_detection_method="deactivate")


def tokens(llm):
    greedy = llm.generate(PROMPTS, max_tokens=8, temperature=0, ignore_eos=True)
    seeded = llm.generate(PROMPTS, max_tokens=8, seed=3, repetition_penalty=1.3, ignore_eos=True)
    mixed = [jaxllm.Sampling(max_tokens=12, seed=4, regex=regex) for regex in (PATTERN, None, PATTERN)]
    shaped = llm.generate(PROMPTS, sampling=mixed)
    return [completion.token_ids for completion in greedy + seeded + shaped]


def arrays(llm):
    with llm.session() as session:
        hidden = np.concatenate([session.forward(PROMPTS[2][:4]), session.forward(PROMPTS[2][4:])])
    return llm.head(hidden).tolist()


def attempt(action):
    try:
        return action()
    except jaxllm.JaxllmError as error:
        return f"{type(error).__name__}: {error}"


def own_collective(value):
    assert multihost_utils.process_allgather(np.int32(value + me)).tolist() == [value, value + 1]


def conversation():
    found = {}
    with jaxllm.LLM(folder / "llama", mesh="2x1", **SMALL) as llm:
        found["unseeded"] = [llm.generate("Hello", max_tokens=12, ignore_eos=True).token_ids for _ in range(2)]
        streams = [llm.stream(prompt, max_tokens=8, temperature=0, ignore_eos=True) for prompt in PROMPTS]
        found["streamed"] = [[], [], []]
        for step in range(8):
            for stream, ids in zip(streams, found["streamed"], strict=True):
                ids += next(stream).token_ids
                own_collective(step)

        # One process lets go of a stream sooner than the other.
        stream = llm.stream(PROMPTS[0], max_tokens=100, ignore_eos=True)
        next(stream)
        if me == 0:
            stream.close()
        found["arrays"] = arrays(llm)
        llm.generate([5], max_tokens=1)
        found["pages in use"] = llm._engine.load().kv_tokens_used

        found["prompt"] = attempt(lambda: llm.generate(["Hello", "Paris"][me]))
        found["invalid on one"] = attempt(lambda: llm.generate("Hello", temperature=[1, -1][me]))
        found["extra"] = attempt(lambda: llm.generate("Hello", **[{}, {"top_k": 3}][me]))
        found["method"] = attempt(lambda: [llm.generate, llm.score][me]("Hello"))
        found["array"] = attempt(lambda: llm.forward(np.full((2, 72), me, np.float32)))
        first, second = (llm.stream(prompt) for prompt in PROMPTS[:2])
        found["stream"] = attempt(lambda: next([first, second][me]))

        class Meddling(dict):
            def items(self):  # runs within the call
                thread = threading.Thread(target=lambda: found.update(thread=attempt(lambda: llm.generate("Hi"))))
                thread.start()
                thread.join()
                return super().items()

        llm.generate("Hello", max_tokens=1, logit_bias=Meddling())
        with llm.session() as session:
            session.forward(random_ids(120))
            found["no pages"] = attempt(lambda: llm.generate(PROMPTS[1]))
        found["afterwards"] = tokens(llm)
        session = llm.session()
        if me == 0:
            session.close()
        found["closed session"] = attempt(lambda: session.forward([5]))
        if me == 1:
            llm.close()
        found["closed model"] = attempt(lambda: llm.generate([5]))
    return found


def mistakes():
    def load(model="llama", **options):
        return attempt(lambda: jaxllm.LLM(folder / model, **SMALL | options) and None)

    return {
        "architecture": load(["llama", "bloom"][me]),
        "weights": load(["llama", "tuned"][me]),
        "adapter": load(adapter=folder / f"adapter{me}"),
        "tokenizer": load(["llama", "bare"][me]),
        "missing": load(["llama", "nowhere"][me]),
        "mesh": load(mesh=["2x1", "1x2"][me]),
        "links": load(links=["native", "xla"][me]),
        "quantize": load(quantize=[None, "int8"][me]),
        "option": load(quantize=["int3", None][me]),
        "small mesh": load(mesh="1x1"),
        "generate": attempt(lambda: jaxllm.generate("Hi", model=folder / "llama", max_tokens=[4, -4][me])),
    }


def unequal():
    with jaxllm.LLM(folder / f"shard{me}", mesh="2x1", stage_layers=[3, 1], **SMALL) as llm:
        return {"layers": list(map(len, llm._runner.network.plan.layers)), "tokens": tokens(llm)}


def drafting():
    """The first process's clock stands still, so by its own the other would choose other drafts."""
    with jaxllm.LLM(
        folder / "llama", mesh="1x2", links="xla", draft_model=folder / ["llama", "nowhere"][me], **SMALL
    ) as llm:
        if me == 0:
            llm._engine._scheduler.speculator._clock = lambda: 0.0
        done = llm.generate(PROMPTS[2], max_tokens=30, seed=1, ignore_eos=True)
        return {"holds it": bool(llm._runner._draft), "answer": [done.token_ids, done.usage.accepted_tokens]}


def choices():
    """On a slow link and on a fast one. Real timings would make the choice depend on the machine."""
    found = []
    for link in (Link(1e-3, 1e8), Link(1e-6, 1e11)):
        with (
            mock.patch("jaxllm.runner.placing.survey", return_value={1 - me: link}),
            mock.patch("jaxllm.runner.placing.measure_pace", return_value=Pace(1e8, 1e9)),
            jaxllm.LLM(folder / "llama", **SMALL) as llm,
        ):
            found.append(dict(llm.mesh.shape))
    return found


def own_files():
    """Whatever the links favour."""
    with (
        mock.patch("jaxllm.runner.placing.quickest", side_effect=AssertionError),
        jaxllm.LLM(folder / ["llama", "later"][me], **SMALL) as llm,
    ):
        return dict(llm.mesh.shape)


def training():
    with jaxllm.LLM(folder / "llama", mesh="1x2", **SMALL) as llm:
        stream = llm.stream(PROMPTS[0], max_tokens=50, ignore_eos=True)  # its steps come between those through Gloo
        next(stream)
        x = llm.embed(PROMPTS[2])
        gradient = llm.backward(x, np.ones_like(x))
        apply, params = llm.differentiable()
        logits = np.asarray(apply(params, x[None]))[0]
        llm.load_weights(load_file(folder / "tuned" / "model.safetensors"))
        return {"gradient": gradient.tolist(), "logits": logits.tolist(), "tokens": tokens(llm)}


def alone():
    mesh = jax.sharding.Mesh(np.array([jax.local_devices()[:1]]), ("stage", "tensor"))
    with jaxllm.LLM(folder / "llama", mesh=mesh, **SMALL) as llm:
        return llm.generate(PROMPTS[0], max_tokens=1 + me, temperature=0).token_ids


def example():
    """What it prints. These processes have already joined."""
    path = str(Path(__file__).parents[2] / "examples" / "multi_host.py")
    with (
        mock.patch("jax.distributed.initialize") as initialize,
        mock.patch("sys.argv", [path, str(folder / "llama")]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path)
    initialize.assert_called_once()
    return printed.getvalue()


def on_mesh(model, mesh, links="auto"):
    with jaxllm.LLM(folder / model, mesh=mesh, links=links, **SMALL) as llm:
        assert llm._runner.network.links.name == links.replace("auto", "native")
        assert len({device.process_index for device in llm.mesh.devices.flat}) == jax.process_count()
        return tokens(llm)


if __name__ == "__main__":
    join_launch()
    folder, me = Path(sys.argv[1]), int(os.environ["OMPI_COMM_WORLD_RANK"])
    results = {case: on_mesh(*case.split()) if " " in case else globals()[case]() for case in sys.argv[2:]}
    (folder / f"{me}-of-{jax.process_count()}.json").write_text(json.dumps(results))
