"""An accelerator's memory, on CPU devices that report a limit and their live arrays as a card's allocator would."""

import gc
import re
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxllm
from jaxllm.base.errors import OutOfMemory
from jaxllm.base.options import Options
from jaxllm.cli.main import main
from jaxllm.cluster.messages import failure
from jaxllm.mesh import devices
from jaxllm.planning.capacity import Device, choose_mesh
from jaxllm.runner import device as device_module
from jaxllm.runner import pool
from jaxllm.runner.device import DeviceRunner
from jaxllm.runner.placing import fitting_mesh
from jaxllm.runner.scratch import device_bytes
from jaxllm.runner.startup import load_model
from jaxllm.weights import load
from tests import tiny
from tests.configs import LLAMA_3_8B, config_of

SMALL = {"mesh": "1x1", "max_step_tokens": 4, "max_running": 4, "kernels": "xla"}
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
IDS = tiny.random_ids(20)
MB = 10**6


class Card:
    """Each device counts the arrays that were made on it since this was."""

    def __init__(self, limit):
        gc.collect()
        self.limit, self.more, self._before = limit, {}, weakref.WeakValueDictionary()
        self._before.update((id(array), array) for array in jax.live_arrays())

    def in_use(self, device=None):
        """An array and its shards are several objects with the same buffers."""
        old, new = {}, {}
        for array in jax.live_arrays():
            for shard in array.addressable_shards:
                if shard.device == (device or jax.devices()[0]):
                    (old if id(array) in self._before else new)[shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
        return sum(size for place, size in new.items() if place not in old)

    def stats(self, device):
        return {"bytes_limit": self.limit, "bytes_in_use": self.in_use(device), **self.more}


@pytest.fixture
def card(monkeypatch):
    card = Card(3 * MB)
    monkeypatch.setattr(devices, "memory_stats", card.stats)
    return card


@pytest.fixture
def events(monkeypatch):
    """Each compiling of all programs and each making of a pool, with its tokens."""
    events = []

    def watch(name):
        method = getattr(DeviceRunner, name)

        def watched(runner, **options):
            events.append((name, runner.limits.kv_tokens))
            method(runner, **options)

        monkeypatch.setattr(DeviceRunner, name, watched)

    watch("compile_all"), watch("make_pool")
    return events


@pytest.fixture
def peaks(card, monkeypatch):
    """The bytes in use each time that weights have arrived."""
    peaks, put = [], load._put

    def watched(*arguments):
        arrays = put(*arguments)
        peaks.append(card.in_use())
        return arrays

    monkeypatch.setattr(load, "_put", watched)
    return peaks


def exhaust(*_):
    """More than a process can address. XLA dispatches it, and fails when its result is read."""
    return jax.jit(lambda x: jnp.sort(x + jnp.arange(1 << 24) * jnp.ones((1 << 24, 1)))[::99999, 3])(jnp.ones(()))


def fail(*_):
    exhaust().block_until_ready()


def temporary_bytes(runner):
    return max(program.memory_analysis().temp_size_in_bytes for program in runner._programs.values())


def test_a_server_compiles_before_it_makes_its_pool_and_again_if_the_estimate_was_low(
    tiny_llama, card, events, monkeypatch
):
    monkeypatch.setattr(pool, "scratch_bytes", lambda *_: 0)
    card.limit = 2_500_000
    runner, _ = load_model(Options(tiny_llama, **SMALL), True)
    names, sizes = zip(*events, strict=True)
    assert names == ("compile_all", "compile_all", "make_pool")
    assert sizes[0] > sizes[1] == sizes[2] == runner.limits.kv_tokens
    assert card.in_use() + temporary_bytes(runner) <= card.limit
    first_pool = device_bytes(runner.network.cache(sizes[0] // 16))
    assert device_bytes(runner.params) + first_pool + runner.needs().scratch > card.limit
    runner.close()


@pytest.mark.parametrize("mesh", ["1x1", pytest.param("2x2", marks=pytest.mark.slow)])
def test_a_draft_model_and_adapters_count(tiny_llama, card, events, mesh):
    options = Options(
        tiny_llama, draft_model=tiny_llama, max_adapters=2, **SMALL | {"mesh": mesh, "max_step_tokens": 1}
    )
    card.limit = 12 * MB
    runner, _ = load_model(options, True)
    scratch = temporary_bytes(runner) + temporary_bytes(runner._draft.runner)
    assert card.limit / 2 < card.in_use() + scratch <= card.limit
    runner.close()


def test_a_script_with_room_to_spare_compiles_nothing_early(tiny_llama, llm, card, events):
    card.limit = 100 * MB
    with jaxllm.LLM(tiny_llama, dtype="float32", **SMALL) as own:
        assert events == [("make_pool", 16384)]
        assert own.generate(IDS, **GREEDY).token_ids == llm.generate(IDS, **GREEDY).token_ids


def test_a_pool_that_leaves_the_steps_no_room_is_refused_and_an_estimate_refuses_nothing(
    tiny_llama, card, events, monkeypatch
):
    with jaxllm.LLM(tiny_llama, kv_cache_tokens=1024, **SMALL) as llm:
        card.limit = card.in_use() + 1000
    with pytest.raises(OutOfMemory, match=r"KV cache of 1024 .* lower max_step_tokens \(now 4\) or max_running"):
        jaxllm.LLM(tiny_llama, kv_cache_tokens=1024, **SMALL)
    assert events[-1] == ("compile_all", 1024)

    card.limit += 2 * MB
    monkeypatch.setattr(pool, "scratch_bytes", lambda *_: 10**12)
    with jaxllm.LLM(tiny_llama, kv_cache_tokens=1024, **SMALL) as llm:
        card.limit = card.in_use() + llm._runner.needs().scratch + 1000
        expected, factors = llm.generate(IDS, **GREEDY).token_ids, jax.device_get(llm.new_adapter())
        with pytest.raises(OutOfMemory, match=r"slots for adapters of rank .* but the steps leave"):
            llm.add_adapter("late", factors)
        card.limit = card.in_use() + 1000
        x = np.ones((8, 72), np.float32)
        with pytest.raises(OutOfMemory, match=r"a backward pass of 8 tokens does not fit .* lower kv_cache_tokens"):
            llm.backward(x, x)
        assert llm.generate(IDS, **GREEDY).token_ids == expected


def test_a_high_estimate_neither_refuses_a_model_nor_cuts_its_context(tiny_llama, card, monkeypatch):
    card.limit = 3 * MB
    monkeypatch.setattr(pool, "scratch_bytes", lambda *_: card.limit - card.in_use() - 30_000)
    with jaxllm.LLM(tiny_llama, **SMALL) as llm:
        assert llm._runner.limits.max_context == llm.config.max_position_embeddings

    config, options = config_of(LLAMA_3_8B), Options(quantize="int4")
    with pytest.raises(OutOfMemory):
        choose_mesh(config, options, cards := [Device(6500 * MB, 0, "gpu")])
    assert str(fitting_mesh(config, options, cards).shape) == "1x1"
    with pytest.raises(OutOfMemory, match=r"max_step_tokens \(now 2048\).* stop other programs"):
        fitting_mesh(config, options, [Device(4000 * MB, 0, "gpu")])


def test_a_default_pool_that_the_compiler_refuses_is_halved_once(tiny_llama, card, events, monkeypatch):
    def compile_all(runner):
        events.append(runner.limits.kv_tokens)
        if runner.limits.kv_tokens > most:
            raise RuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory space hbm")

    monkeypatch.setattr(DeviceRunner, "compile_all", compile_all)
    for most, given, attempts in [(0, None, 2), (1000, 1024, 1)]:  # noqa: B007 - compile_all reads it
        events.clear()
        with pytest.raises(OutOfMemory, match=r"compiling.* lower kv_cache_tokens"):
            load_model(Options(tiny_llama, kv_cache_tokens=given, **SMALL), True)
        assert len(events) == attempts
    most = 3000
    runner, _ = load_model(Options(tiny_llama, **SMALL), True)
    assert events[1] > most >= runner.limits.kv_tokens > events[1] / 3
    runner.close()


def test_late_adapters_leave_room_for_steps_that_are_not_compiled_yet(tiny_llama, card, monkeypatch):
    card.limit = 100 * MB
    monkeypatch.setattr(pool, "scratch_bytes", lambda *_: 2 * MB)
    with jaxllm.LLM(tiny_llama, kv_cache_tokens=64, **SMALL) as llm:
        factors = jax.device_get(llm.new_adapter())
        card.limit = card.in_use() + 2 * MB + 1000
        with pytest.raises(OutOfMemory, match=r"but the steps leave"):
            llm.add_adapter("late", factors)


def test_a_pool_needs_one_piece_of_memory(tiny_llama, card):
    def tokens(**stats):
        card.more = stats
        with jaxllm.LLM(tiny_llama, **SMALL) as llm:
            return llm._runner.limits.kv_tokens

    card.limit = 30 * MB
    whole = tokens(largest_free_block_bytes=0, pool_bytes=card.limit)
    assert tokens(largest_free_block_bytes=10 * MB, pool_bytes=card.limit) < whole / 2
    assert tokens(largest_free_block_bytes=1000, pool_bytes=MB) == whole  # its allocator grows on demand
    half = tokens(largest_free_block_bytes=15 * MB, pool_bytes=card.limit)
    assert tokens(largest_free_block_bytes=0, pool_bytes=15 * MB) == half < whole  # and has grown by half


@pytest.mark.parametrize(("at_once", "held", "free"), [(None, 60, 50), (None, 0, 80), ("false", 60, 80)])
def test_a_card_that_other_programs_share(monkeypatch, at_once, held, free):
    """JAX's limit is a share of the whole card. It takes what it can get of that at its first array."""
    stats = {"bytes_limit": 90, "bytes_in_use": 10, "pool_bytes": held}
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", at_once or "")
    assert devices.free_on([SimpleNamespace(platform="gpu", memory_stats=lambda: stats)]) == [free]


def test_an_allocator_that_tells_nothing_is_named(monkeypatch):
    class Silent:
        platform, device_kind, memory_stats = "gpu", "NVIDIA L4", lambda self: None

    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    with pytest.raises(jaxllm.InvalidArgument, match="unset XLA_PYTHON_CLIENT_ALLOCATOR, which is platform"):
        devices.free_on([Silent()])


@pytest.mark.parametrize(("mesh", "quantize"), [("1x1", None), ("2x2", "int4")])
def test_no_weight_is_on_a_device_twice(tiny_llama, card, peaks, mesh, quantize):
    card.limit, options = 100 * MB, SMALL | {"mesh": mesh, "quantize": quantize, "kv_cache_tokens": 64}
    for _ in range(2):  # a closed model has left nothing
        with jaxllm.LLM(tiny_llama, **options) as llm:
            assert max(peaks) == device_bytes(llm._runner.params)
            held = card.in_use()
            llm.load_weights(load_file(tiny_llama / "model.safetensors"))
            assert max(peaks) == held == card.in_use()
            peaks.clear()


def test_new_weights_that_do_not_fit_beside_those_that_the_caller_holds_change_nothing(tiny_llama, monkeypatch):
    doubled = {name: 2 * array for name, array in load_file(tiny_llama / "model.safetensors").items()}
    with jaxllm.LLM(tiny_llama, kv_cache_tokens=64, **SMALL) as llm:
        before, (_, held) = llm.logits(IDS), llm.differentiable(frozen=True)
        monkeypatch.setattr(load, "_put", fail)
        with pytest.raises(OutOfMemory, match=r"replacing weights.* delete the params of an earlier differentiable"):
            llm.load_weights(doubled)
        np.testing.assert_array_equal(llm.logits(IDS), before)
        del held, _
        gc.collect()
        with pytest.raises(jaxllm.Unavailable, match="the old weights are gone, so load the model again"):
            llm.load_weights(doubled)
        with pytest.raises(jaxllm.Unavailable, match="the old weights are gone"):
            llm.generate(IDS, **GREEDY)


def test_a_load_that_runs_out_says_so_and_its_error_holds_no_weights(tiny_llama, card, monkeypatch):
    card.limit = 100 * MB
    monkeypatch.setattr(device_module, "_device_zeros", fail)
    with pytest.raises(OutOfMemory, match=r"making the KV pool.* lower kv_cache_tokens \(now 64\)") as caught:
        jaxllm.LLM(tiny_llama, kv_cache_tokens=64, **SMALL)
    assert card.in_use() < 1000
    assert failure(caught.value).invalid  # so a leader gives up on its first mesh, and does not try it again


def test_a_command_that_runs_out_prints_one_line(tiny_llama, monkeypatch, capsys):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")  # or main would set it for later tests
    monkeypatch.setattr(load, "_put", fail)
    with pytest.raises(SystemExit) as stop:
        main(["generate", "hello", "--model", str(tiny_llama), "--quantize", "int8"])
    line = r"Error: the CPU ran out of memory loading the weights, when .*; set quantize to int4 \(now int8\), or .*\n"
    assert stop.value.code == 2 and re.fullmatch(line, capsys.readouterr().err)


def test_a_step_that_runs_out_after_it_was_sent_names_the_options(tiny_llama, monkeypatch, caplog):
    def advance(runner, ticks):
        runner._finished.append((runner._stages[0], exhaust()))
        runner._stages = [None]

    monkeypatch.setattr(DeviceRunner, "_advance", advance)
    ways = r"lower kv_cache_tokens \(now 64\), max_step_tokens \(now 4\), max_running \(now 4\) or max_context \(now 64"
    with jaxllm.LLM(tiny_llama, kv_cache_tokens=64, **SMALL) as llm, pytest.raises(jaxllm.Unavailable, match=ways):
        llm.generate(IDS, **GREEDY)
    assert "ran out of memory in a step" in caplog.text and "Traceback" not in caplog.text
