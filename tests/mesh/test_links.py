import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxllm.base.mesh_shape import AXES, MeshShape
from jaxllm.mesh.devices import make_mesh
from jaxllm.mesh.gloo import GlooLinks

SHAPE = MeshShape(2, 2)
X = np.random.default_rng(0).standard_normal((4, 3, 256)).astype(np.float32)  # [device, tokens, width]
X[:, 0] = 0
STAGES = X.reshape(2, 2, 3, 256)
CASES = {
    "all_reduce": (lambda links, x: links.all_reduce(x, x.dtype), STAGES.sum(axis=1).repeat(2, axis=0)),
    "all_gather": (GlooLinks.all_gather, np.concatenate([STAGES[:, 0], STAGES[:, 1]], axis=-1).repeat(2, axis=0)),
    "to_next_stage": (GlooLinks.to_next_stage, np.concatenate([0 * STAGES[0], STAGES[0]])),
}


@pytest.mark.parametrize("case", CASES)
def test_what_each_sync_dtype_sends(case):
    (move, expected), sizes = CASES[case], {}
    for dtype, error in (("float32", 1e-6), ("bfloat16", 0.02), ("int8", 0.04)):
        links, spec = GlooLinks(make_mesh(SHAPE), dtype), PartitionSpec(AXES)
        function = jax.shard_map(
            lambda x, links=links: move(links, x[0])[None], mesh=make_mesh(SHAPE), in_specs=spec, out_specs=spec
        )
        program = jax.jit(function).lower(X).compile()
        np.testing.assert_allclose(program(X), expected, atol=error)
        ((bits, shape),) = re.findall(
            r"= \(?[a-z]+(\d+)\[([\d,]+)\].* (?:all-to-all|collective-permute)\(", program.as_text()
        )
        sizes[dtype] = int(bits) * math.prod(map(int, shape.split(",")))
    assert sizes["float32"] == 2 * sizes["bfloat16"] >= 3.5 * sizes["int8"]
