"""Fused GPU kernels, written in Pallas for its Mosaic GPU back end."""
