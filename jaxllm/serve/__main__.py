"""`python -m jaxllm.serve` is another spelling of `python -m jaxllm serve`."""

import runpy
import sys

sys.argv.insert(1, "serve")
runpy.run_module("jaxllm", run_name="__main__")
