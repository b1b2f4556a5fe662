"""`jaxllm batch`: its two files, the two kinds of line, the loop that runs them, and a folder that runners share."""
