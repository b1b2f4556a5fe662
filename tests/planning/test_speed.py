import pytest

from jaxllm.base.mesh_shape import parse_mesh
from jaxllm.base.options import Options
from jaxllm.mesh.net.survey import Link
from jaxllm.planning.capacity import Device, choose_mesh, place
from jaxllm.planning.speed import Cluster, Pace, decode_rate, quickest
from tests.configs import LLAMA_3_8B, config_of

CONFIG, PACE = config_of(LLAMA_3_8B), Pace(5e10, 4e11)
FAST, SLOW, FREE = Link(5e-5, 1.25e9), Link(2e-2, 1.25e7), Link(0, 1e15)


def cluster(count, link, memory=64e9):
    devices = [Device(int(memory), host) for host in range(count)]
    return Cluster(devices, PACE, link if callable(link) else lambda *hosts: link)


def milliseconds(mesh, link, streams=1):
    """Between one stream's tokens."""
    hosts = cluster((shape := parse_mesh(mesh)).size, link)
    return (
        1000 * streams / decode_rate(CONFIG, Options(), hosts, place(CONFIG, Options(), hosts.devices, shape), streams)
    )


def chosen(hosts, **options):
    options = Options(**options)
    return str(quickest(CONFIG, options, hosts, choose_mesh(CONFIG, options, hosts.devices)).shape)


def test_figures_worked_out_by_hand():
    assert milliseconds("1x1", FREE) == pytest.approx(300, rel=0.01)  # 7.5 G weights of 2 bytes, at 50 GB/s
    assert milliseconds("1x1", FREE, 17) == pytest.approx(600, rel=0.01)  # and 16 more tokens, at 400 G a second
    assert milliseconds("1x2", Link(1e-3, 1e15)) == pytest.approx(150 + 66, rel=0.01)  # 32 x 2 + 2 exchanges
    assert milliseconds("1x2", Link(0, 1e7)) == pytest.approx(150 + 132, rel=0.01)  # 65 x 16 kB, and 257 kB of logits
    assert milliseconds("2x1", Link(1e-2, 1e15)) == pytest.approx(300 + 20, rel=0.01)
    assert milliseconds("2x1", FREE, 34) == pytest.approx(600, rel=0.03)  # each stage has 17 at a time


def test_the_links_decide_between_tensor_and_stage_splits():
    assert [chosen(cluster(4, link)) for link in (FAST, SLOW)] == ["1x4", "4x1"]
    assert chosen(cluster(4, lambda a, b: FAST if a // 2 == b // 2 else SLOW)) == "2x2"
    assert chosen(cluster(2, Link(5e-5, 1.25e6))) == "2x1"


def test_what_the_user_asked_for_stands():
    assert chosen(cluster(4, FAST), mesh="4x1") == "4x1"
    assert chosen(cluster(4, FAST), stage_layers="8,8,8,8") == "4x1"
