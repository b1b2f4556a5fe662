"""One mesh over several processes.

Any program joins jax.distributed through `join.py`, which first counts the processes (`rollcall.py`).

A server has one leader (`leader.py`), which keeps the engine. Every other process that takes part is a member
(`follower.py`), and repeats the engine's calls on a runner of its own (`remote.py`). A policy decides which members
make the mesh and what follows a loss: `elastic.py` keeps replicas on whichever workers are there, and `fixed.py` has
one mesh and ends with it.
"""
