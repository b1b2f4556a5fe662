"""From options to a runner: mesh, plan, kernels, weights, KV pool."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.base.errors import OutOfMemory
from jaxllm.base.exhaustion import naming_exhaustion, smaller_weights
from jaxllm.base.mesh_shape import AXES, MeshShape
from jaxllm.base.options import Options
from jaxllm.engine.step import Description
from jaxllm.kernels.formats import FORMATS
from jaxllm.kernels.native import library
from jaxllm.kernels.native.kernels import NativeKernels
from jaxllm.kernels.select import select_kernels
from jaxllm.mesh.hosts import Hosts, all_hosts
from jaxllm.mesh.select import select_links
from jaxllm.planning.capacity import plan_for
from jaxllm.planning.footprint import quantization
from jaxllm.planning.paging import choose_layout
from jaxllm.planning.sizing import check_context
from jaxllm.runner.compile_cache import enable_compile_cache, replace_damaged_entries
from jaxllm.runner.device import DeviceRunner
from jaxllm.runner.facts import model_facts
from jaxllm.runner.network import Network
from jaxllm.runner.opening import OpenedModel, about_the_draft, open_tensors
from jaxllm.runner.placing import place_model
from jaxllm.runner.pool import Loaded, RunnerStart
from jaxllm.weights.adapter import saved_tensors
from jaxllm.weights.formats import plan_formats
from jaxllm.weights.kept import KeptSlices
from jaxllm.weights.load import Loader, local_names
from jaxllm.weights.published import log_imports
from jaxllm.weights.tensors import Tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lent:
    """What a worker gives to a mesh, which may be built while another serves."""

    per_process: Sequence[int]  # how many devices each process gives to `options.mesh`
    memory: int  # bytes, over this one's devices
    slices: KeptSlices | None = None
    draft_slices: KeptSlices | None = None


def build_runner(opened: OpenedModel, serving: bool, lent: Lent | None = None) -> DeviceRunner:
    """Every process of the mesh calls it, and all return or raise together."""
    try:
        return _build_runner(opened, serving, lent)
    except OutOfMemory as error:  # its frames hold what was loaded, while a script or a notebook tries again
        raise error.without_frames()  # noqa: B904 - it is the same error


def _build_runner(opened: OpenedModel, serving: bool, lent: Lent | None) -> DeviceRunner:
    options, config, hosts = opened.options, opened.config, all_hosts(opened.options.mesh)
    tensors = hosts.together(lambda: open_tensors(opened))
    if hosts.count > 1:
        facts = hosts.together(lambda: model_facts(opened, tensors))
        hosts.check_same(facts, "give every process the same model and options")
    hosts.together(lambda: check_context(options, config))
    if hosts.count == 1 or jax.default_backend() != "cpu":  # else only process 0 would gain, and wait for the rest
        enable_compile_cache()
    replace_damaged_entries()
    options, mesh = place_model(opened, tensors, hosts, lent.per_process if lent else None)
    network, params = load_network(options, tensors, mesh, hosts, lent.slices if lent else None)
    small_slices = lent.draft_slices if lent else None
    draft = hosts.together(lambda: _load_draft(opened, mesh, small_slices) if hosts.index == 0 else None)
    draft_context = hosts.gather(draft[0].model.config.max_position_embeddings if draft else 0)[0]
    network = replace(network, layout=choose_layout(config, network.plan.layers, drafting=draft_context > 0))
    shape, platform, kernels = network.plan.shape, network.platform, network.kernels.name
    placement = tuple(map(len, network.plan.layers)), tuple(device.process_index for device in mesh.devices.flat)
    formats, held = quantization(config, options), network.plan.held
    description = Description(
        str(shape), kernels, platform, formats, *placement, network.kv_format, held.start, held.stop
    )
    network.links.connect()
    offered = lent.memory if lent else None
    return RunnerStart(options, network, params, draft, draft_context, description, hosts, serving, offered).runner()


def load_network(
    options: Options, tensors: Tensors, mesh: Mesh, hosts: Hosts, kept: KeptSlices | None = None
) -> Loaded:
    """The hosts settle on kernels and formats first, so a difference shows before any of them reads a weight."""
    model, platform = tensors.model, mesh.devices.flat[0].platform
    shape = MeshShape(*mesh.devices.shape)
    spans_hosts = any(len({device.process_index for device in stage}) > 1 for stage in mesh.devices)
    plan = plan_for(model.config, options, shape, spans_hosts)
    kernels = hosts.together(
        lambda: select_kernels(options.kernels, platform, options.threads, len(mesh.local_devices))
    )
    hosts.check_same({"kernels": kernels.name}, "install jaxllm alike on every host, or use kernels='xla'")
    links = select_links(options.links, mesh, hosts, options.sync_dtype)
    alike = isinstance(kernels, NativeKernels) and len(set(hosts.gather(library.arithmetic()))) == 1
    if links.identical_programs and isinstance(kernels, NativeKernels):
        kernels = kernels.anonymous()

    # A host may have only the files of its own layers, so each reports on those.
    names = local_names(tensors, plan, mesh)
    local = hosts.together(lambda: {name: tensors.format(name).name for name in names})
    stored = {name: FORMATS[format] for report in hosts.gather(local) for name, format in report.items()}
    if options.quantize or options.dtype != "float32":
        saved = saved_tensors(tensors)
        log_imports(saved.source.name, [saved.info(name) for name in names if name in saved.declared], options.quantize)
        if widened := sum(name in saved.declared and stored[name] != saved.format(name) for name in names):
            log.warning(
                "widened the %d four-bit tensors that the adapter changes to int8, to keep their values", widened
            )
    loader = Loader(tensors, plan_formats(model, stored.__getitem__, options), plan, kernels, mesh)
    network = Network(model, plan, kernels, links, mesh, platform, options.dtype == "float32", loader, alike)
    guard = naming_exhaustion("loading the weights", platform, smaller_weights(quantization(model.config, options)))
    return replace(network, kv_dtype=options.kv_dtype), hosts.together(guard(replace(loader, kept=kept).load))


def _load_draft(opened: OpenedModel, mesh: Mesh, kept: KeptSlices | None) -> Loaded | None:
    if not opened.draft:
        return None
    with about_the_draft():
        alone = Mesh(np.array([mesh.local_devices[:1]]), AXES)
        return load_network(opened.draft.options, open_tensors(opened.draft), alone, Hosts(), kept)
