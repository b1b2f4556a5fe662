"""What fits where: a model's bytes on each device, the choice of a mesh, and the size of the KV pool."""
