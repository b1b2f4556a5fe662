import pytest

from jaxllm.base.options import Options
from jaxllm.planning.capacity import Device
from jaxllm.planning.replicas import compare_replicas, share_out
from jaxllm.planning.speed import Cluster
from tests.planning.test_speed import CONFIG, FAST, FREE, PACE, SLOW

# The model has 16.06 GB of weights. A host reads a token's 7.5 G of them in 300 ms, and needs 18.75 ms for each
# further stream's token. A token of KV cache takes 131 kB.


def compare(gigabytes, link=FAST, per_host=1, platform="cpu", draft=0, **options):
    devices = [Device(int(size * 1e9), index // per_host, platform) for index, size in enumerate(gigabytes)]
    return compare_replicas(CONFIG, Options(**options), Cluster(devices, PACE, lambda *hosts: link), int(draft * 1e9))


def meshes(comparison):
    return {fleet.count: [str(replica.placement.shape) for replica in fleet.replicas] for fleet in comparison.fleets}


def test_two_replicas_give_twice_one_hosts_rate_at_half_the_streams():
    split, two = compare([64, 64], FREE).fleets
    assert two.latency == pytest.approx(0.3, rel=0.01) and split.latency == pytest.approx(0.15, rel=0.01)
    assert two.throughput == pytest.approx(2 * 32 / (0.3 + 31 * 0.01875), rel=0.01)
    assert split.throughput == pytest.approx(64 / ((0.3 + 63 * 0.01875) / 2), rel=0.01)  # the weights are read once


def test_every_row_has_64_streams_in_all():
    three = compare([64] * 3).fleets[-1]
    assert three.throughput == pytest.approx(22 / (0.3 + 21 * 0.01875) + 2 * 21 / (0.3 + 20 * 0.01875), rel=0.005)
    assert compare([64] * 70, mesh="1x1").fleets[-1].throughput == pytest.approx(64 / 0.3, rel=0.01)  # six are idle


def test_the_links_decide():
    best = [compare([64] * 4, link) for link in (SLOW, FREE)]
    assert [(found.for_latency.count, found.for_throughput.count) for found in best] == [(4, 4), (1, 1)]


def test_a_model_too_large_for_one_host_is_not_replicated_on_each():
    found = compare([12] * 4, SLOW)
    assert meshes(found) == {1: ["4x1"], 2: ["2x1", "2x1"], 4: []}
    assert (found.auto, found.for_latency.count, found.for_throughput.count) == (2, 2, 2)
    assert list(meshes(compare([3] * 8))) == [1, 2]  # no more are tried after the first that fails


def test_cramped_replicas_are_shown_but_not_chosen():
    found = compare([18, 18], SLOW)  # 90% of each leaves 140 MB, or about 1,000 tokens
    assert found.fleets[1].fits and found.fleets[1].throughput > found.fleets[0].throughput
    assert (found.auto, found.for_latency.count, found.for_throughput.count) == (1, 1, 1)


def test_the_count_that_auto_takes_has_a_row():
    found = compare([4.4] * 15, SLOW)  # four hosts have 15.8 GB to use, and five 19.8
    assert found.auto == 3 and list(meshes(found)) == [1, 2, 3, 5]
    assert list(meshes(compare([4.4] * 25, SLOW))) == [1, 2, 3, 5, 6]


def test_unequal_replicas_have_the_latency_of_the_slowest():
    found = compare([64] * 3, FREE)
    assert meshes(found)[2] == ["1x2", "1x1"] and found.fleets[1].latency == pytest.approx(0.3, rel=0.01)


def test_hosts_are_shared_out_by_number_and_then_by_memory():
    assert share_out({"a": 16, "b": 8, "c": 16, "d": 8}, 2) == [("a", "b"), ("c", "d")]
    assert share_out({"a": 64, "b": 32, "c": 16}, 2) == [("a",), ("b", "c")]
    assert share_out({"a": 64, "b": 1, "c": 1, "d": 1}, 2) == [("a", "d"), ("b", "c")]
    assert compare([12, 12, 8, 8]).auto == 2  # the two small hosts together would not hold it


def test_a_host_is_never_divided():
    assert meshes(compare([80] * 8, SLOW, per_host=4, platform="gpu")) == {1: ["2x4"], 2: ["1x4", "1x4"]}


def test_a_lone_cpu_host_works_with_all_its_devices():
    assert compare([32] * 4, per_host=2).fleets[1].latency == pytest.approx(0.15, rel=0.01)


def test_each_replica_holds_a_draft_model():
    alone, drafting = (compare([32, 32], draft=size).fleets[1].replicas for size in (0, 2))
    lost = [a.placement.kv_tokens - b.placement.kv_tokens for a, b in zip(alone, drafting, strict=True)]
    assert lost == pytest.approx([0.9 * 2e9 / 131_072] * 2, rel=0.01)


@pytest.mark.parametrize("options", [{"mesh": "2x1"}, {"stage_layers": "16,16"}])
def test_a_layout_that_was_asked_for_holds_where_it_can(options):
    found = meshes(compare([64] * 4, FREE, **options))
    assert (found[2], found[4]) == (["2x1"] * 2, ["1x1"] * 4)


def test_the_kv_cache_that_was_asked_for_is_each_replicas():
    assert [compare([32, 32], kv_cache_tokens=n).auto for n in (90_000, 110_000)] == [2, 1]  # 12.7 GB hold 97,000
