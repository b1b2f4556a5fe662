"""`jaxllm serve`, as a leader that hardly makes a returning worker wait. test_members.py checks the real waits.

Its speculator's clock stands still, so that the machine's speed does not decide whether anything is drafted.
"""

import runpy
from functools import partial

from jaxllm.cluster import members
from jaxllm.engine import engine

if __name__ == "__main__":
    members.SETTLE = 0.25
    engine.Speculator = partial(engine.Speculator, clock=lambda: 0.0)
    runpy.run_module("jaxllm.serve", run_name="__main__")
