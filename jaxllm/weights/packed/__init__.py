"""Matrices that GPTQ, AWQ, compressed-tensors or an FP8 quantizer saved as several tensors. Imports no JAX."""
