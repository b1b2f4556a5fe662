"""A research script on a host like a stock Debian's: stock_host.py MODEL COORDINATOR INDEX. It prints its results."""

import json
import socket
import sys

import jax
import numpy as np

import jaxllm

if __name__ == "__main__":
    model, coordinator, index = sys.argv[1:]
    assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
    jax.distributed.initialize(coordinator, 2, int(index), cluster_detection_method="deactivate")
    found = {}
    for links in ("native", "xla"):
        with jaxllm.LLM(model, mesh="1x2", links=links, dtype="float32") as llm:
            found[links] = llm.generate("Hello", max_tokens=6, seed=1, ignore_eos=True).token_ids
            if links == "native":
                found["logits"] = llm.logits(list(range(3, 103)))[::11].tolist()  # its sums travel in pieces
                found["gradient"] = llm.backward(x := llm.embed([5, 6]), np.ones_like(x)).tolist()
    print(json.dumps(found))
