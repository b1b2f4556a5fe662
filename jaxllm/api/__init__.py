"""What scripts call: LLM, Client and generate(). Importing any of them does not import JAX."""
