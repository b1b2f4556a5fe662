"""Groups are written as letters. A worker's memory is in GB, and the model takes 3."""

import random

import pytest

from jaxllm.base.options import Options
from jaxllm.cluster.forming import Recipe
from jaxllm.cluster.grouping import arrange
from tests.cluster.test_members import config, member  # noqa: F401 - a fixture


@pytest.fixture
def arranged(config):  # noqa: F811
    def run(groups, names, wanted, memory=8, gpus="", **options):
        known = {*names, *"".join(groups)}
        workers = {name: member(name, memory, platform="gpu" if name in gpus else "cpu") for name in known}
        before, assign = (
            [[workers[name] for name in group] for group in groups],
            Recipe(Options(**options), config).assign,
        )
        after = arrange(before, [workers[name] for name in names], wanted, assign)
        return ["".join(worker.name for worker in group) for group in after]

    return run


def test_workers_are_shared_out_evenly(arranged):
    assert arranged([], "abcde", 1) == ["abcde"]
    assert arranged([], "abcde", 2) == ["ace", "bd"]
    assert arranged([], "abcde", 2, mesh="2x1") == ["ac", "bd"]


def test_there_are_only_as_many_replicas_as_fit(arranged):
    assert arranged([], "ab", 3) == ["a", "b"]
    assert arranged([], "abc", 2, memory=2) == ["abc"]
    assert arranged([], "a", 1, memory=2) == []


def test_the_leaders_own_choice(arranged):
    assert arranged([], "abc", None) == ["a", "b", "c"]
    assert arranged([], "abcde", None, memory=2) == ["abe", "cd"]
    assert arranged([], "abcde", None, mesh="1x2") == ["ab", "cd"]
    assert arranged([], "a", None, mesh="1x2") == ["a"]
    assert arranged([], "abcd", None, gpus="cd") == ["c", "d"]


def test_a_replica_keeps_its_number_and_its_workers(arranged):
    assert arranged(["ac", "bd"], "abd", 2) == ["a", "bd"]
    assert arranged(["a", "bd"], "abde", 2) == ["ae", "bd"]
    assert arranged(["a", "b", "c"], "bc", None) == ["", "b", "c"]
    assert arranged(["", "b", "c"], "bcd", None) == ["d", "b", "c"]


def test_workers_move_when_a_replica_falls_apart_or_can_be_made_again(arranged):
    assert arranged(["a", "bc"], "bc", 2) == ["c", "b"]
    assert arranged(["ab", "cd"], "abc", 2, memory=2) == ["abc", ""]
    assert arranged(["abc", ""], "abcd", 2, memory=2) == ["ab", "cd"]


@pytest.mark.parametrize("wanted", [1, 2, 3, None])
def test_an_arrangement_is_stable_and_uses_a_worker_once(config, wanted):  # noqa: F811
    draw, assign, groups = random.Random(wanted), Recipe(Options(), config).assign, []
    everyone = [member(name, draw.choice([1, 2, 2.5, 8])) for name in "abcdef"]
    for _ in range(20):
        workers = [worker for worker in everyone if draw.random() < 0.8]
        groups = arrange(groups, workers, wanted, assign)
        seated = [worker for group in groups for worker in group]
        assert len(set(seated)) == len(seated) and set(seated) <= set(workers) and bool(seated) == bool(assign(workers))
        assert all(assign(group).members == group for group in groups if group)
        assert arrange(groups, workers, wanted, assign) == groups
