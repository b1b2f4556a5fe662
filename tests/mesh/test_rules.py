"""A user's partition rules."""

import itertools
import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import jaxllm
from benchmarks.cluster import Cluster
from jaxllm.base.errors import InvalidArgument
from jaxllm.base.options import Options
from jaxllm.cli.plan import command as plan_command
from jaxllm.models.declarations import Stored
from jaxllm.models.layers import Linear
from jaxllm.models.llama import ATTENTION, MLP, Llama
from jaxllm.planning.capacity import shares
from jaxllm.planning.footprint import Footprint
from tests import tiny
from tests.models.parity import PROMPTS, check
from tests.oracle import reference_logits
from tests.runner import test_gradient
from tests.runner.test_layer_ranges import IDS, MODELS, SMALL
from tests.serve.servers import health, until
from tests.weights.test_mixed import held_bytes, write_mixed

slow = pytest.mark.slow
ATTENTION_WHOLE, KV_WHOLE = {"heads": None, "kv_heads": None}, {"kv_heads": None}
NOTHING = dict.fromkeys(("heads", "mlp", "vocab", "experts", "expert_mlp"))
OTHERS = {"mlp": None, "vocab": None, "positions": "model"}
TABLES = [
    attention | {"mlp": mlp, "vocab": vocab}
    for attention, mlp, vocab in itertools.product(({}, KV_WHOLE, ATTENTION_WHOLE), *[("tensor", None)] * 2)
]


def named(value):
    return ",".join(f"{axis}={rule}" for axis, rule in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("family", "mesh", "rules"),
    [
        ("gpt_oss", "2x2", ATTENTION_WHOLE),
        ("olmo2", "1x3", KV_WHOLE | OTHERS),
        pytest.param("llama", "1x2", NOTHING | {"layers": None}, marks=slow),
        *(pytest.param("llama", "2x4", rules, marks=slow) for rules in TABLES),
        *(
            pytest.param(family, mesh, rules, marks=slow)
            for family in MODELS
            for mesh, rules in (("1x4", KV_WHOLE | OTHERS), ("1x2", ATTENTION_WHOLE), ("2x2", NOTHING))
        ),
    ],
    ids=named,
)
def test_any_table_equals_transformers(tmp_path, family, mesh, rules):
    check(tiny.write_model(tmp_path, MODELS[family], tokenizer=False), PROMPTS, 8, mesh=mesh, partition_rules=rules)


@pytest.mark.parametrize(
    ("family", "mesh", "rules"),
    [
        ("bloom", "1x4", KV_WHOLE | {"vocab": None}),
        pytest.param("llama", "2x2", ATTENTION_WHOLE, marks=slow),
        pytest.param("gpt2", "1x2", OTHERS, marks=slow),
        pytest.param("olmo2", "1x3", KV_WHOLE, marks=slow),
        pytest.param("olmo2", "1x2", ATTENTION_WHOLE, marks=slow),
        pytest.param("gpt_oss", "2x2", NOTHING, marks=slow),
    ],
    ids=named,
)
def test_gradients_and_new_weights(tmp_path, family, mesh, rules):
    old, new = (tiny.write_model(tmp_path / str(seed), MODELS[family], seed=seed, tokenizer=False) for seed in (0, 1))
    x, *theirs = test_gradient.expected(new)
    with jaxllm.LLM(old, mesh=mesh, partition_rules=rules, dtype="float32", **SMALL) as llm:
        llm.load_weights(load_file(new / "model.safetensors"))
        for ours, right in zip(test_gradient.logits_and_gradient(llm, x), theirs, strict=True):
            np.testing.assert_allclose(ours, right, atol=1e-3)


@slow
@pytest.mark.parametrize("quantize", ["int8", "int4", "mixed"])
def test_quantized_weights_are_the_same_under_any_table(tiny_llama, tmp_path, quantize):
    """The XLA kernels round no activations."""
    model, options = tiny_llama, {"quantize": quantize, "dtype": "float32"}
    if quantize == "mixed":
        model, options = write_mixed(tmp_path, tiny.LLAMA)[0], {}
    logits, options = [], options | SMALL
    for rules in (None, ATTENTION_WHOLE, KV_WHOLE | OTHERS, NOTHING):
        with jaxllm.LLM(model, mesh="1x3", partition_rules=rules, kernels="xla", kv_dtype="float32", **options) as llm:
            logits.append(llm.logits(IDS[:16]))
        np.testing.assert_allclose(logits[-1], logits[0], atol=1e-3)


@pytest.mark.parametrize("rules", [ATTENTION_WHOLE, KV_WHOLE | OTHERS, NOTHING], ids=named)
def test_specs_and_the_planner_tell_what_devices_hold(tmp_path, rules):
    model = tiny.write_model(tmp_path, tiny.GPT2, tokenizer=False)
    options = {"mesh": "1x3", "partition_rules": rules, "quantize": "int8", "dtype": "float32", **SMALL}
    with jaxllm.LLM(model, **options) as llm:
        runner, specs = llm._runner, llm.partition_specs
        for path, spec in specs.items():
            for array in jax.tree.leaves(runner.params[path]):
                first, second, _ = (np.asarray(shard.data) for shard in array.addressable_shards)
                assert array.sharding.spec == spec and np.array_equal(first, second) == ("tensor" not in spec)
        share = shares(llm.config, Options(**options), runner.network.plan, "cpu")[0]
        assert held_bytes(llm) == share.weights
        assert runner._state.cache.addressable_data(0).nbytes == share.kv_per_token * SMALL["kv_cache_tokens"]
    divided = {path for path, spec in specs.items() if "tensor" in spec}
    assert ("out.weight" in divided, "down.weight" in divided) == ("heads" not in rules, "mlp" not in rules)


@pytest.mark.parametrize(
    ("family", "rules"),
    [
        ("qwen3_moe", ATTENTION_WHOLE | {"experts": "tensor"}),
        *(pytest.param("opt", rules, marks=slow) for rules in ({}, OTHERS, NOTHING)),
    ],
    ids=named,
)
def test_the_planner_counts_the_exchanges_that_a_step_makes(tmp_path, family, rules):
    model = tiny.write_model(tmp_path, MODELS[family], tokenizer=False)
    options = {"mesh": "1x2", "partition_rules": rules, "links": "native", **SMALL}
    with jaxllm.LLM(model, **options) as llm:
        llm._runner.ledgers = []
        llm.generate([5], max_tokens=1)
        _, calls, sent, *_ = np.asarray(llm._runner.ledgers[0][0])[0]
        cost = Footprint(llm.config, Options(**options), llm._runner.network.plan, True)
    assert calls == cost.exchanges(0) and 0 <= sent - cost.within_stage(0) <= 16 * calls  # each has a header


def test_plan_takes_rules(tiny_llama):
    def meshes(rules):
        flags = ["--memory=1GB", "--devices=2", "--latency=1ms", "--json", "--partition-rules", json.dumps(rules)]
        return json.loads(CliRunner().invoke(plan_command, [str(tiny_llama), *flags]).stdout)["meshes"]

    (split, _), (whole,) = meshes({}), meshes(NOTHING | {"layers": None})
    assert whole["mesh"] == "1x2" and whole["devices"][0]["sent"] == 0 < split["devices"][0]["sent"]
    assert whole["devices"][0]["kv_per_token"] == 2 * split["devices"][0]["kv_per_token"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"head": None}, "cannot set the axis 'head'; did you mean heads?"),
        ({"batch": "tensor"}, "'batch'; those that can be divided are heads, "),
        ({"mlp": "data"}, "mlp in partition_rules must be 'tensor' or None .*, got 'data'"),
        ({"mlp": ["tensor", "stage"]}, "mlp in partition_rules must be"),
        ({"vocab": False}, "vocab in partition_rules must be"),
        ({"layers": "tensor"}, "layers in partition_rules must be 'stage' or None"),
        ({"hidden": "tensor"}, "hidden in partition_rules must be None .*every device needs all of it"),
        ({"heads": None, "kv_heads": "model"}, "divides kv_heads but keeps heads whole"),
        ({"head_count": None, "kv_heads": "tensor"}, "divides kv_heads but keeps heads whole"),
        ({"heads": None, "head_count": "tensor"}, "different rules for heads and head_count"),
        ({"layers": None}, "keeps layers whole, but mesh 2x2 has 2 stages"),
        ({1: None}, "must be a mapping"),
    ],
)
def test_a_wrong_table_is_refused_before_a_weight_is_read(tiny_llama, monkeypatch, rules, message):
    monkeypatch.delattr("jaxllm.weights.load.Loader.load")
    with pytest.raises(InvalidArgument, match=message) as caught:
        jaxllm.LLM(tiny_llama, mesh="2x2", partition_rules=rules)
    assert caught.value.param == "partition_rules"


class KeysFirst(Llama):
    """Its MLP has an axis of its own, and its fused matrix starts with an axis that the queries' need not follow."""

    def __init__(self, config):
        super().__init__(config)
        axes = {"k_proj": "kv_heads", "v_proj": "kv_heads", "q_proj": "heads"}
        self.qkv = Linear(
            *(Stored(ATTENTION + name, axis) for name, axis in axes.items()), columns="hidden", role="qkv"
        )
        gate, up = (Stored(MLP + name, "inner") for name in ("gate_proj", "up_proj"))
        self.gate_up = Linear(gate, up, columns="hidden", role="up")
        self.down = Linear(Stored(MLP + "down_proj", "hidden"), columns="inner", role="down")

    def axis_sizes(self):
        return super().axis_sizes() | {"inner": self.config.intermediate_size}

    def attention(self, x, attend, shard):
        k, v, q = self.split_heads(self.qkv.split(x, shard))
        return self.out(attend(q, k, v), shard)


def test_an_architecture_with_its_own_axis(tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path, tiny.LLAMA, tokenizer=False)
    expected = reference_logits(model, IDS[:16])
    (model / "config.json").write_text(json.dumps(tiny.LLAMA | {"model_type": "keys_first"}))
    monkeypatch.setitem(jaxllm.models.registry.ARCHITECTURES, "keys_first", f"{__name__}:KeysFirst")
    rules = KV_WHOLE | {"inner": None, "layers": "stage", "hidden": None}
    with jaxllm.LLM(model, mesh="1x2", partition_rules=rules, dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(llm.logits(IDS[:16]), expected, atol=1e-3)
        specs = llm.partition_specs
    assert (specs["qkv.weight"], specs["down.weight"]) == (jax.P("stage", "tensor", None), jax.P("stage", None, None))
    with pytest.raises(InvalidArgument, match="cannot set the axis 'inner'"):
        jaxllm.LLM(model, partition_rules={"inner": "tensor"})


@slow
@pytest.mark.parametrize(("rules", "kernels"), [(KV_WHOLE | OTHERS, "xla"), (NOTHING, "native")], ids=named)
def test_workers_follow_the_rules_and_the_range_of_their_leader(tiny_llama, llm, tmp_path, rules, kernels):
    flags = "--dtype=float32", "--max-step-tokens=4", "--min-workers=2", "--no-rehearse", "--mesh=1x2", "--layers=1:4"
    flags += f"--kernels={kernels}", "--partition-rules", json.dumps(rules)
    with Cluster(tmp_path, tiny_llama, *flags) as cluster:
        for name in "ab":
            cluster.start_worker(name, "--threads=1", "--memory=1GB")
        cluster.leader.wait_for("formed mesh 1x2")
        until(lambda: health(cluster.leader)[0] == "SERVING")
        with jaxllm.Client(cluster.leader.address) as client:
            logits = client.head(client.forward(llm.forward(IDS, range(1)), range(1, 4)))
        assert any("'a' has layers 1 to 3, 'b' has layers 1 to 3" in line for line in cluster.leader.log)
    np.testing.assert_allclose(logits, reference_logits(tiny_llama, IDS), atol=1e-3)


def test_the_example(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["partition_rules.py", str(tiny_llama)])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/partition_rules.py"))
    np.testing.assert_allclose(*names["logits"], atol=1e-3)
    assert ["tensor" in line for line in capsys.readouterr().out.splitlines() if "qkv" in line] == [True, False]
