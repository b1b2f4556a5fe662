"""`jaxllm serve` on a runner that only counts: no JAX, and requests that last as long as a test likes."""

import os
import resource
import sys
import time
from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np

from jaxllm.cli.main import main
from jaxllm.engine.step import SAMPLE, Description, Limits
from jaxllm.serve import server

FATAL_TOKEN = 330
WORKER = {"name": "a", "state": "online", "devices": 2, "first_layer": 1, "layer_count": 3, "memory_bytes": 2**31}


def counted(prompt_length, count):
    return [3 + position % 300 for position in range(prompt_length, prompt_length + count)]


class CountingRunner:
    description = Description("1x1", "counting", "cpu", None)

    def __init__(self, opened, serving):
        while os.path.exists(os.environ.get("LOAD_WHILE_EXISTS", "")):
            time.sleep(0.01)
        self.limits = Limits(
            pages=2**16, max_context=2**19, max_running=opened.options.max_running or 8, max_step_tokens=256
        )
        self.steps = deque()

    def submit(self, step):
        self.steps.append(step)

    def collect(self):
        step = self.steps.popleft()
        if FATAL_TOKEN in step.tokens:
            raise RuntimeError("the device caught fire")
        time.sleep(0.003)
        samples = np.zeros(len(step.rows), SAMPLE)
        samples["token"] = 3 + (step.positions[step.rows["index"]] + 1) % 300
        samples["top_ids"] = np.arange(3, 23)
        return samples

    def close(self):
        pass


if __name__ == "__main__":
    if files := int(os.environ.get("OPEN_FILES", 0)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    sys.modules["jaxllm.runner.build"] = SimpleNamespace(build_runner=CountingRunner)
    server.serve = partial(server.serve, cluster=lambda: {"workers": [WORKER]})
    main(["serve", *sys.argv[1:]])
