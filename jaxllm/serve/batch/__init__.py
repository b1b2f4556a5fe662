"""`jaxllm batch`: its two files, the two kinds of line, and the loop that runs them."""
