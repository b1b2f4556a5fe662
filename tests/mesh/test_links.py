"""Each kind of links against NumPy, and the native ones against their twin, between this process's virtual devices."""

import math
import re
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxllm
from jaxllm.base.mesh_shape import AXES, STAGE, MeshShape
from jaxllm.mesh import pipes
from jaxllm.mesh.devices import make_mesh
from jaxllm.mesh.gloo import GlooLinks
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.links import LEDGER
from jaxllm.mesh.native_links import NativeLinks
from jaxllm.mesh.select import select_links
from tests.tiny import random_ids

ERRORS = {"float32": 1e-6, "bfloat16": 0.03, "int8": 0.06}
HEADER = 12  # bytes
MOVES = {
    "all_reduce": lambda links, x, live: links.all_reduce(lambda x, _: x, x, live, x.dtype),
    "all_gather": lambda links, x, live: links.all_gather(x, live),
    "to_next_stage": lambda links, x, live: links.to_next_stage(x, live, live)(),
    "from_last_stage": lambda links, x, live: links.from_last_stage(x, live),
    "from_last_device": lambda links, x, live: links.from_last_device(x, live),
}


def inputs(shape, rows=5, width=72):
    x = np.random.default_rng(0).standard_normal((shape.size, rows, width)).astype(np.float32)
    x[:, 0] = 0
    return x


def by_numpy(x, shape):
    stages = x.reshape(shape.stages, shape.tensor, *x.shape[1:])
    return {
        "all_reduce": stages.sum(axis=1).repeat(shape.tensor, axis=0),
        "all_gather": np.concatenate(stages.swapaxes(0, 1), axis=-1).repeat(shape.tensor, axis=0),
        "to_next_stage": np.concatenate([0 * stages[0], *stages[:-1]]),
        "from_last_stage": np.concatenate([stages[-1]] * shape.stages),
        "from_last_device": np.stack([x[-1]] * shape.size),
    }


def program(links, mesh, moves=MOVES):
    def run(x, live):
        begun = links.begin()
        return {name: move(begun, x[0], live)[None] for name, move in moves.items()}, begun.ledger()

    spec = PartitionSpec(AXES)
    return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False))


@pytest.fixture(params=["shared memory", "sockets"])
def native(request, monkeypatch, tmp_path):
    """Opens native links, whose bytes go each way in turn. Over sockets, sums travel in pieces."""
    if request.param == "sockets":
        monkeypatch.setattr(pipes, "SHARED_FOLDER", str(tmp_path / "absent"))

    def open_links(shape, wire=None):
        links = NativeLinks.open(GlooLinks(make_mesh(shape), wire))
        links.pipes.over_network = request.param == "sockets"
        request.addfinalizer(links.close)
        return links

    return open_links


@pytest.mark.parametrize(
    ("mesh", "wire"),
    [
        ((2, 2), "bfloat16"),
        ((2, 3), "int8"),
        ((2, 4), "float32"),
        ((3, 1), None),
    ],
)
def test_both_kinds_move_the_live_rows_as_numpy_does(native, mesh, wire):
    shape = MeshShape(*mesh)
    x, links = inputs(shape), native(shape, wire)
    twins, _ = program(links.twin, links.twin.mesh)(x, 5)
    run = program(links, links.twin.mesh)
    for live in (5, 2, 0, 5):
        results, _ = run(x, live)
        for name, expected in by_numpy(x, shape).items():
            np.testing.assert_allclose(twins[name], expected, atol=ERRORS[wire or "float32"], err_msg=name)
            np.testing.assert_allclose(results[name][:, :live], twins[name][:, :live], atol=1e-6, err_msg=name)
            assert np.isfinite(results[name]).all()


@pytest.mark.parametrize("live", [300, 130, 64, 1])
def test_sums_that_outgrow_every_buffer_are_added_in_the_order_of_the_devices(native, live):
    shape = MeshShape(1, 3)
    x, links = inputs(shape, 300, 4096), native(shape)
    results, ledgers = program(links, links.twin.mesh, {"sum": MOVES["all_reduce"]})(x, live)
    for own in np.asarray(results["sum"]):
        np.testing.assert_array_equal(own[:live], ((x[0] + x[1]) + x[2])[:live])
    pieces = -(-live // 75) if links.pipes.over_network else 1
    for ledger in np.asarray(ledgers).view(LEDGER)[:, 0]:
        assert ledger["sent"] == ledger["received"] == 2 * (live * 4096 * 4 + pieces * HEADER)


def test_what_each_sync_dtype_sends():
    shape, sizes = MeshShape(1, 2), {}
    x, mesh, moves = inputs(shape, 3, 256), make_mesh(shape), {"sum": MOVES["all_reduce"]}
    for wire in ERRORS:
        with closing(NativeLinks.open(twin := GlooLinks(mesh, wire))) as links:
            sizes[wire] = int(np.asarray(program(links, mesh, moves)(x, 3)[1]).view(LEDGER)[0, 0]["sent"]) - HEADER
        text = program(twin, mesh, moves).lower(x, 3).compile().as_text()
        ((bits, dimensions),) = re.findall(r"= \(?[a-z]+(\d+)\[([\d,]+)\].* all-to-all\(", text)
        assert int(bits) // 8 * math.prod(map(int, dimensions.split(","))) == sizes[wire]
    assert sizes == {"float32": 3 * 1024, "bfloat16": 3 * 512, "int8": 3 * 272}


def test_rows_that_were_not_due_end_every_device_for_good(native):
    shape = MeshShape(2, 1)
    x, links = inputs(shape), native(shape)
    moves = {"wrong": lambda links, x, live: links.to_next_stage(x, live, jnp.where(live > 2, live - 1, live))()}
    run = program(links, links.twin.mesh, moves)
    jax.block_until_ready(run(x, 2))
    for live in (4, 2):
        with pytest.raises(Exception, match=r"device 0: out of step|device 1: closed"):
            jax.block_until_ready(run(x, live))


def test_a_hand_over_may_pass_other_exchanges(native):
    def moves(links, x, live):
        arrival = links.to_next_stage(x, live, live)
        last = links.from_last_device(links.all_gather(x, live), live)
        return lax.cond(lax.axis_index(STAGE) >= 0, arrival, lambda: x) + last[:, -x.shape[1] :]

    shape = MeshShape(3, 2)
    x, links = inputs(shape, 200, 2048), native(shape)
    expected = by_numpy(x, shape)["to_next_stage"] + x[-1]
    np.testing.assert_array_equal(program(links, links.twin.mesh, {"all": moves})(x, 200)[0]["all"], expected)


def test_shared_memory_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(pipes, "SHARED_FOLDER", str(tmp_path))
    with closing(select_links("native", make_mesh(MeshShape(1, 2)), Hosts(), None)), open("/proc/self/maps") as maps:
        assert str(tmp_path) in maps.read() and not list(tmp_path.iterdir())
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": "2x3"},
        {"mesh": "4x1", "kernels": "xla"},
        {"mesh": "2x2", "quantize": "int4", "sync_dtype": "int8"},
    ],
    ids=lambda options: options["mesh"],
)
def test_a_model_gives_the_same_on_both_kinds(tiny_llama, options):
    prompts, found = [random_ids(length, length) for length in (1, 40, 6, 9, 3)], {}
    for links in ("native", "xla"):
        with jaxllm.LLM(tiny_llama, links=links, dtype="float32", max_step_tokens=4, **options) as llm:
            assert llm._runner.network.links.name == links
            completions = llm.generate(prompts, max_tokens=8, seed=1, ignore_eos=True)
            found[links] = [one.token_ids for one in completions], llm.logits(prompts[2])
    assert found["native"][0] == found["xla"][0]
    np.testing.assert_allclose(found["native"][1], found["xla"][1], atol=1e-4)
