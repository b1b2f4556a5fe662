"""A runner's programs from shapes alone, for devices that are not here."""

import re
from dataclasses import dataclass

import jax
from jax.sharding import AbstractDevice, AbstractMesh

from jaxllm.base.mesh_shape import AXES, MeshShape, parse_mesh
from jaxllm.base.options import Options
from jaxllm.engine.step import Limits
from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.select import select_kernels
from jaxllm.mesh.xla_links import XlaLinks
from jaxllm.models.registry import build_model
from jaxllm.planning.capacity import plan_model
from jaxllm.planning.paging import choose_layout
from jaxllm.runner.network import Network
from jaxllm.runner.packet import buckets
from jaxllm.runner.program import trace_step
from jaxllm.weights.formats import plan_formats
from jaxllm.weights.params import abstract_params
from tests.configs import config_of

TARGETS = {"cuda": ("gpu", "pallas", "NVIDIA H100 80GB HBM3"), "tpu": ("tpu", "auto", "TPU v5")}
DECODE, PREFILL, PAGES = 16, 2048, 22_000


def abstract_mesh(name, target):
    shape, (platform, _, kind) = parse_mesh(name), TARGETS[target]
    return AbstractMesh((shape.stages, shape.tensor), AXES, abstract_device=AbstractDevice(kind, None, platform))


def as_published(name):
    """The format of a tensor: gpt-oss has its experts in four bits."""
    return "mxfp4" if name.endswith("_proj") else "bfloat16"


@dataclass(frozen=True)
class Shapes:
    network: Network
    params: dict
    limits: Limits

    @classmethod
    def of(cls, settings, mesh, target, stored=as_published, stage_layers=None, **options):
        config, options, (platform, kernels, _) = config_of(settings), Options(**options), TARGETS[target]
        model, plan = build_model(config), plan_model(config, MeshShape(*mesh.axis_sizes), stage_layers)
        kernels, layout = select_kernels(kernels, platform, None, 1), choose_layout(config, plan.layers)
        params = abstract_params(plan_formats(model, lambda name: FORMATS[stored(name)], options), plan, kernels, mesh)
        exact, cache = options.dtype == "float32", {"layout": layout, "kv_dtype": options.kv_dtype}
        network = Network(model, plan, kernels, XlaLinks(mesh), mesh, platform, exact, **cache)
        slots = {"adapters": options.max_adapters or 0, "adapter_rank": options.max_adapter_rank or 0}
        return cls(network, params, Limits(PAGES, 8192, 256, PREFILL, plan.shape.stages, layout=layout, **slots))

    @property
    def buckets(self):
        return buckets(self.limits, self.network.width, self.network.model.config.vocab_size)

    @property
    def cache(self):
        """One device's part."""
        pool = self.network.cache(self.limits.pages)
        return jax.ShapeDtypeStruct(pool.sharding.shard_shape(pool.shape), pool.dtype)

    def bucket(self, tokens):
        return next(bucket for bucket in self.buckets if bucket.tokens == tokens)

    def step(self, tokens):
        return trace_step(self.network, self.params, self.limits, self.bucket(tokens))

    def ending(self, ending):
        return ending.trace(self.network, self.limits, self.buckets)


def control_flow(text):
    """The branches and loops of some StableHLO. A loop is counted if it runs until its counter reaches a constant."""
    found = re.findall(r"stablehlo\.(case|if)\b", text)
    for condition in re.findall(r"stablehlo\.while\(.*?cond \{(.*?)\} do \{", text, re.DOTALL):
        operations = re.findall(r"stablehlo\.(\w+)", condition)
        found.append("counted loop" if operations == ["constant", "compare", "return"] else "while")
    assert text.count("stablehlo.while") == sum(kind not in ("case", "if") for kind in found)
    return found


def fused_kernels(text):
    """Whether some StableHLO calls any. It must make no other foreign call."""
    targets = set(re.findall(r"custom_call @\"?([\w.$]+)", text)) - {"mhlo.topk"}
    assert all("mosaic_gpu" in target for target in targets), targets
    return bool(targets)
