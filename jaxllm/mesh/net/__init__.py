"""Sockets between processes, for a mesh and for the cluster around it. Nothing here imports JAX."""
