"""`jaxllm bench --check`. `suite.py` lists what is checked, and `parts.py` runs it."""
