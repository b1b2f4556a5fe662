"""Native links through a relay. Two threads open them as two processes would, each for one of our virtual devices."""

import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import lax
from msgspec.structs import replace

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape
from jaxllm.kernels.native import libcrypto
from jaxllm.mesh import pipes, select
from jaxllm.mesh.devices import make_mesh
from jaxllm.mesh.gloo import GlooLinks
from jaxllm.mesh.hosts import Hosts
from jaxllm.mesh.native_links import NativeLinks, Routes
from jaxllm.mesh.net.cipher import RECORDS_PER_KEY, TAG_BYTES, Cipher
from jaxllm.mesh.net.peers import Peers
from tests.mesh.relay import Relay, flip
from tests.mesh.test_links import HEADER, MOVES, inputs, program

SHAPE, GATHER = MeshShape(1, 2), {"gather": MOVES["all_gather"]}
HEAD = HEADER + TAG_BYTES
SIZE = HEAD + 5 * 72 * 4 + TAG_BYTES  # of `inputs` on the wire


@dataclass(frozen=True)
class ThreadHosts(Hosts):
    peers: Peers = None


def on_both(action):
    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(action, process) for process in (0, 1)]


@pytest.fixture
def met(request, monkeypatch, tmp_path):
    """Returns the two Hosts, and the relay through which process 1 calls process 0."""
    monkeypatch.setattr(pipes, "SHARED_FOLDER", str(tmp_path / "absent"))
    monkeypatch.setattr(pipes, "_numbers", itertools.repeat(next(pipes._numbers)))

    def meet(token="secret"):
        group = [Peers(process, "127.0.0.1", 3600, token) for process in (0, 1)]
        request.addfinalizer((relay := Relay(group[0].card.port)).close)
        cards = {0: replace(group[0].card, port=relay.address[1]), 1: group[1].card}
        for meeting in on_both(lambda process: group[process].meet(cards)):
            meeting.result()
        return [ThreadHosts((0, 1), process, group[process]) for process in (0, 1)], relay

    return meet


def open_pipes(hosts):
    devices = np.array([SimpleNamespace(process_index=process) for process in (0, 1)])
    meshes = [SimpleNamespace(devices=devices, local_devices=[device], size=2) for device in devices]
    return on_both(lambda process: pipes.Pipes(meshes[process], hosts[process], [(0, 1)]))


@pytest.fixture
def linked(met, request):
    def link(token="secret", shape=SHAPE):
        hosts, relay = met(token)
        both = [opening.result() for opening in open_pipes(hosts)]
        request.addfinalizer(lambda: [each.close() for each in both])
        return NativeLinks(GlooLinks(make_mesh(shape), None), Routes.of(shape.stages, shape.tensor), both[0]), relay

    return link


@pytest.mark.parametrize("token", ["secret", ""])
def test_rows_are_hidden_if_there_is_a_token(linked, token):
    (links, relay), x = linked(token), inputs(SHAPE)
    jax.block_until_ready(program(links, links.twin.mesh, GATHER)(x, 5))
    assert [relay.saw(x[device, 1, :4].tobytes()) for device in (0, 1)] == [not token] * 2


@pytest.mark.parametrize(
    ("shape", "rows", "width"),
    [(SHAPE, 300, 4096), (SHAPE, 3, 20_000), (MeshShape(2, 1), 500, 72)],
    ids=["whole records", "rows beyond a record", "a last short record"],
)
def test_results_are_the_twins(linked, shape, rows, width):
    (links, _), x = linked(shape=shape), inputs(shape, rows, width)
    twins, run = program(links.twin, links.twin.mesh)(x, rows)[0], program(links, links.twin.mesh)
    for live in (rows, 1, 0, rows - 1):
        for name, result in run(x, live)[0].items():
            np.testing.assert_array_equal(np.asarray(result)[:, :live], np.asarray(twins[name])[:, :live], name)


def test_the_records_are_those_of_the_python_cipher_across_a_change_of_key(linked, monkeypatch):
    keys, encrypt = {}, pipes.Pipes._encrypt

    def note(self, sockets):
        keys.update({devices: channel.link_keys for devices, channel in sockets.items()})
        encrypt(self, sockets)

    def gather_often(links, x, live):
        return lax.fori_loop(0, count, lambda _, y: links.all_gather(x, live), links.all_gather(x, live))

    monkeypatch.setattr(pipes.Pipes, "_encrypt", note)
    (links, relay), x, count = linked(), inputs(SHAPE), RECORDS_PER_KEY // 2
    jax.block_until_ready(program(links, links.twin.mesh, {"gather": gather_often})(x, 5))
    cipher, room, expected = Cipher(keys[1, 0][0]), memoryview(bytearray(SIZE)), bytearray()
    for number in range(count + 1):
        for data in (struct.pack("=3I", number, 5, 72 * 4), x[1].tobytes()):
            expected += room[: cipher.seal(memoryview(data), room)]
    assert relay.streams[1][0].endswith(expected)


@pytest.mark.parametrize("change", ["header", "rows", "tag", "replayed", "sent back", "cut"])
def test_a_change_ends_the_links_for_good(linked, change):
    (links, relay), x = linked(), inputs(SHAPE)
    run = program(links, links.twin.mesh, GATHER)
    jax.block_until_ready(run(x, 5))
    own, others = (bytes(stream[-SIZE:]) for stream in relay.streams[1])
    changes = {"header": flip(4), "rows": flip(HEAD + 300), "tag": flip(SIZE - 1), "replayed": lambda _: own}
    changes |= {"sent back": lambda _: others, "cut": lambda data: data[:HEAD] + data[HEAD + 8 :] + bytes(8)}
    relay.change_next(SIZE, changes[change])
    for _ in range(2):
        with pytest.raises(Exception, match=r"device 1: not authentic|device 0: closed"):
            jax.block_until_ready(run(x, 5))


@pytest.fixture
def no_libcrypto(monkeypatch):
    monkeypatch.setattr(libcrypto, "functions", libcrypto.functions.__wrapped__)
    monkeypatch.setattr(libcrypto, "_places", lambda: ["libabsent.so", "libc.so.6"])


def test_without_libcrypto_a_token_is_an_error(met, no_libcrypto):
    for opening in open_pipes(met()[0]):
        with pytest.raises(InvalidArgument, match=r"need OpenSSL's libcrypto.* install OpenSSL 3"):
            opening.result()


@pytest.mark.parametrize("case", ["no token", "shared memory"])
def test_clear_pipes_need_no_libcrypto(met, no_libcrypto, case, monkeypatch, tmp_path):
    if case == "shared memory":
        monkeypatch.setattr(pipes, "SHARED_FOLDER", str(tmp_path))
    for opening in open_pipes(met("" if case == "no token" else "secret")[0]):
        opening.result().close()


@pytest.mark.parametrize("lacking", ["native library", "libcrypto"])
def test_a_fall_back_to_gloo_warns_that_the_token_does_not_cover_it(met, monkeypatch, caplog, lacking):
    monkeypatch.setattr(*{"native library": (select, "_built"), "libcrypto": (libcrypto, "is_there")}[lacking], bool)
    mesh, (clear, _), (private, _) = make_mesh(SHAPE), met(""), met()

    def choose(name, hosts):
        return on_both(lambda process: select.select_links(name, mesh, hosts[process], None))

    assert {choice.result().name for choice in choose("xla", private)} == {"xla"}
    for choice in choose("auto", clear):
        choice.result().close()
    assert "does not encrypt" not in caplog.text
    assert {choice.result().name for choice in choose("auto", private)} == {"xla"}
    assert caplog.text.count("does not encrypt the activations") == caplog.text.count(lacking) == 2
