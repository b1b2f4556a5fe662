import time

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cluster.members import Member, assign
from jaxllm.cluster.messages import Hardware, Offer
from jaxllm.mesh.net.survey import Link
from jaxllm.models.hf_config import read_config

GB = 10**9


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """30 layers of 0.1 GB, and little else."""
    path = tmp_path_factory.mktemp("config") / "config.json"
    path.write_text(
        '{"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 30,'
        '"num_attention_heads": 16, "vocab_size": 512, "max_position_embeddings": 64, "torch_dtype": "bfloat16"}'
    )
    return read_config({"config.json": path}.get)


def member(name, memory=8, speed=1.0, platform="cpu", devices=1, ends=("10.0.0.1", "10.0.0.2"), advertised=None):
    hardware = Hardware(platform, (int(memory * GB),) * devices, speed, 5 * speed)
    return Member(name, name, Offer(name, name, 1.0, hardware, advertised), ends=ends)


def layers(config, *members, **options):
    return {seat.member.name: len(seat.layers) for seat in assign(config, Options(**options), members).seats}


def test_stages_follow_speed_within_memory(config):
    assert layers(config, member("a", speed=2), member("b")) == {"a": 20, "b": 10}
    assert layers(config, member("a", speed=1.1), member("b")) == {"a": 15, "b": 15}
    assert layers(config, member("a", speed=2, memory=1.2), member("b")) == {"a": 10, "b": 20}


def test_room_is_kept_for_a_draft_model(config):
    pair = member("a", speed=2, memory=2.2), member("b")
    seats = assign(config, Options(), pair, draft_bytes=GB).seats
    assert [len(seat.layers) for seat in seats] == [10, 20] != list(layers(config, *pair).values())


def test_measured_links_change_the_mesh_but_not_which_workers_are_wanted(config):
    a, b = pair = [member(name, speed=1e10) for name in "ab"]
    before = assign(config, Options(), pair)
    assert (before.options.mesh, before.unsurveyed) == ("2x1", True)
    for link, mesh in ((Link(5e-5, 1e9), "1x2"), (Link(1e-2, 1e9), "2x1")):
        a.links["b"] = b.links["a"] = link
        after = assign(config, Options(), pair)
        assert (after.options.mesh, after.unsurveyed) == (mesh, False)
        assert (after.cost, after.seating) == (before.cost, before.seating)
        assert assign(config, Options(links="xla"), pair).options.mesh == "2x1"
    assert assign(config, Options(), [a, b, member("c", speed=1e10)]).unsurveyed


def test_mesh_and_stage_layers_are_preferences(config):
    a, b, c = map(member, "abc")
    assert layers(config, a, b, c, mesh="1x2") == {"a": 30, "b": 30}
    assert layers(config, a, b, stage_layers="25,5") == {"a": 25, "b": 5}
    assert layers(config, a, mesh="2x1", stage_layers="25,5") == {"a": 30}
    costs = [assign(config, Options(mesh="1x2"), members).cost for members in ([a], [a, b], [a, b, c])]
    assert costs[0] > costs[1] == costs[2]  # so a third worker interrupts nothing


def test_accelerators_go_first_and_never_mix_with_cpus(config):
    assert layers(config, member("a"), member("b", platform="gpu", devices=2)) == {"b": 30}
    assert layers(config, member("a"), member("b", platform="gpu", memory=1)) == {"a": 30}


def test_too_little_memory_is_explained(config):
    with pytest.raises(InvalidArgument, match=r"fits on no mesh of 2 devices with 2\.00 GB"):
        layers(config, member("a", memory=1), member("b", memory=1))


def test_a_worker_on_the_leaders_host_gets_an_address_that_others_reach(config):
    members = [member("a", ends=("127.0.0.1", "127.0.0.1")), member("b"), member("c", advertised="c.example")]
    addresses = [seat.address for seat in assign(config, Options(), members).seats]
    assert addresses == ["10.0.0.1", "10.0.0.2", "c.example"]


def test_each_fault_doubles_the_wait_until_steady_service(monkeypatch):
    clock, worker, waits = [1000.0], member("a"), []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for served in (20, 20, 20, 100):
        worker.serving_since = clock[0]
        clock[0] += served
        worker.stand_down(fault=True)
        worker.stand_down(fault=True)  # its other channel
        while not worker.settled:
            clock[0] += 1
        waits.append(clock[0] - worker.since)
    assert waits == [6, 12, 24, 6]
