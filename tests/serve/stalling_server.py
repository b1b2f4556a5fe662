"""`jaxllm serve`, where answers stall after STALL_AFTER tokens, so that a signal always finds them unfinished."""

import os
import sys

from jaxllm.cli.main import main
from jaxllm.engine.generation import Generation

schedulable = Generation.schedulable


def stalling(self, runs_ahead):
    stalled = len(self.tokens) - self.prompt_length >= int(os.environ["STALL_AFTER"])
    return self.scheduled if stalled else schedulable(self, runs_ahead)


if __name__ == "__main__":
    Generation.schedulable = stalling
    main(["serve", *sys.argv[1:]])
