"""`jaxllm serve`, as a leader that hardly makes a returning worker wait. test_members.py checks the real waits."""

import runpy

from jaxllm.cluster import members

if __name__ == "__main__":
    members.SETTLE = 0.25
    runpy.run_module("jaxllm.serve", run_name="__main__")
