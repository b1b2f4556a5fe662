"""The gradients of parameters and adapters through LLM.differentiable(), against transformers and peft."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.kernels.formats import INT8
from jaxllm.kernels.native.library import PATH_VARIABLE
from jaxllm.runner import apply as applying
from jaxllm.runner import dense
from tests import tiny
from tests.models.families import CONFIGS
from tests.oracle import reference, reference_logits
from tests.runner.test_gradient import NARROW, WEIGHTS

IDS = np.array([tiny.random_ids(11, seed) for seed in (1, 2)])
SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 64}
TIED = tiny.LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
MODELS = CONFIGS | {"llama": tiny.LLAMA, "tied": TIED, "bloom": tiny.BLOOM, "opt": tiny.OPT | NARROW, "gpt2": tiny.GPT2}
WHOLE, SLICED = {"experts": "tensor"}, {"expert_mlp": "tensor"}
UP = "model.layers.1.mlp.up_proj.weight"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def loss_of(apply):
    def loss(params, adapter=None):
        logits = apply(params, IDS, adapter=adapter)
        return (logits * WEIGHTS).sum(), logits

    return loss


def autograd(model):
    """The logits, and the gradient of each parameter that takes one."""
    torch = pytest.importorskip("torch")
    logits = model(torch.tensor(IDS), use_cache=False).logits
    (logits * torch.tensor(WEIGHTS)).sum().backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return logits.detach().numpy(), {name: p.grad.numpy() for name, p in trained.items()}


def assert_close(ours, theirs, tolerance=1e-3):
    assert ours.keys() == theirs.keys()
    for name, right in theirs.items():
        assert np.linalg.norm(ours[name] - right) <= tolerance * np.linalg.norm(right) + 1e-4, name


@pytest.mark.parametrize(
    ("family", "mesh", "rules", "stored", "kernels"),
    [
        ("tied", "2x4", None, "bfloat16", "native"),
        ("mixtral", "1x2", WHOLE, "float32", "native"),
        slow("qwen3_moe", "2x2", WHOLE, "float32", "native"),
        slow("llama", "1x1", None, "float32", "native"),
        slow("llama", "3x3", None, "float16", "native"),
        slow("llama", "1x5", None, "bfloat16", "xla"),
        slow("tied", "1x1", None, "float16", "xla"),
        slow("bloom", "2x4", None, "float32", "native"),
        slow("opt", "3x2", None, "float32", "xla"),
        slow("gpt2", "2x2", None, "float32", "native"),
        slow("gpt_neox", "1x2", None, "float32", "native"),
        slow("gemma2", "1x3", None, "float32", "native"),
        slow("gemma3_text", "2x1", None, "float32", "native"),
        slow("phi3", "1x4", None, "float32", "native"),
        slow("granite", "2x2", None, "float32", "native"),
        slow("smollm3", "1x1", None, "float32", "native"),
        slow("olmo2", "1x5", None, "float32", "native"),
        slow("mixtral", "1x8", WHOLE, "float32", "xla"),
        slow("qwen3_moe", "5x1", None, "bfloat16", "native"),
        slow("granitemoe", "1x2", {"experts": None, "expert_mlp": None}, "float32", "native"),
        slow("gpt_oss", "2x4", WHOLE, "float32", "native"),
        slow("gpt_oss", "1x2", SLICED, "bfloat16", "native"),
        slow("gpt_oss", "2x2", {"heads": None}, "float32", "native"),
        slow("olmo2", "1x3", {"kv_heads": None, "vocab": None}, "float32", "native"),
        slow("gpt2", "2x2", {"kv_heads": None, "mlp": None, "positions": "tensor"}, "float32", "native"),
        slow("tied", "1x2", dict.fromkeys(("heads", "mlp", "vocab", "layers")), "float32", "xla"),
    ],
    ids=str,
)
def test_the_gradient_of_params(tmp_path, monkeypatch, family, mesh, rules, stored, kernels):
    monkeypatch.setattr(dense, "TILE", 4)
    folder = tiny.write_model(tmp_path, MODELS[family], dtype=stored, tokenizer=False)
    model = copy.deepcopy(reference(folder)).requires_grad_()
    logits, theirs = autograd(model)
    with jaxllm.LLM(folder, mesh=mesh, partition_rules=rules, kernels=kernels, **SMALL) as llm:
        apply, params = llm.differentiable()
        ours, our_logits = jax.jit(jax.grad(loss_of(apply), has_aux=True))(params)
    for name, right in model.named_parameters():
        np.testing.assert_array_equal(params[name], right.detach())
        assert ours[name].sharding.is_equivalent_to(params[name].sharding, right.ndim)
    np.testing.assert_allclose(our_logits, logits, atol=1e-3)
    assert_close(ours, theirs)


@pytest.mark.parametrize(("stored", "mesh"), [("bfloat16", "1x1"), slow("float16", "2x2"), slow("float32", "1x3")])
def test_a_training_loop_compiles_once_and_generates_what_apply_gives(tmp_path, caplog, stored, mesh):
    folder, optimizer = tiny.write_model(tmp_path, TIED, dtype=stored, tokenizer=False), optax.adam(0.003)
    with jaxllm.LLM(folder, mesh=mesh, kv_dtype="float32", **SMALL) as llm:
        apply, params = llm.differentiable()

        def loss(params):
            logits = apply(params, IDS[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:, 1:]).mean()

        @jax.jit(donate_argnums=(0, 1))
        def train(params, state):
            value, grads = jax.value_and_grad(loss)(params)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(params, updates), state, value

        with jax.set_mesh(llm.mesh):
            state, losses, scored, held = optimizer.init(params), [], [], []
        for step in range(5):
            with jax.log_compiles(step > 0):
                scored.append(-np.mean([score.logprobs for score in llm.score(IDS.tolist())]))
                params, state, value = train(params, state)
                llm.load_weights(params)
            losses.append(float(value))
            held.append(sum(array.nbytes for array in jax.live_arrays()))
    np.testing.assert_allclose(scored, losses, atol=1e-4)
    assert losses[-1] < losses[0] - 1 and "ompiling" not in caplog.text and held[-1] <= held[1]


def test_some_of_params_with_embeddings_and_without_jit(llm, tiny_llama):
    _, theirs = autograd(copy.deepcopy(reference(tiny_llama)).requires_grad_())
    (apply, params), x = llm.differentiable(), llm.embed(IDS)
    names = [UP, "model.norm.weight"]
    ours = jax.grad(lambda some: (apply(params | some, x) * WEIGHTS).sum())({name: params[name] for name in names})
    assert_close(ours, {name: theirs[name] for name in names})


def with_peft(folder, arrays):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    ranks = {name.removesuffix(".lora_A.weight"): len(a) for name, a in arrays.items() if "lora_A" in name}
    config = peft.LoraConfig(target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=ranks)
    model = peft.get_peft_model(copy.deepcopy(reference(folder)), config).eval()
    given = {f"base_model.model.{name}": torch.tensor(array) for name, array in arrays.items()}
    assert not peft.set_peft_model_state_dict(model, given).unexpected_keys
    logits, grads = autograd(model)
    return logits, {name.removeprefix("base_model.model.").replace(".default", ""): g for name, g in grads.items()}


def moved(adapter):
    rng = np.random.default_rng(0)
    return {name: np.asarray(a) + 0.05 * rng.standard_normal(a.shape, np.float32) for name, a in adapter.items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "mesh", "targets", "frozen"),
    [
        ("llama", "1x4", None, True),
        slow("llama", "2x4", None, True),
        slow("llama", "1x1", ["q_proj", "layers.2.mlp.down_proj"], False),
        slow("bloom", "3x2", None, True),
        slow("gpt2", "1x4", None, False),
        slow("phi3", "1x3", None, True),
        slow("gpt_oss", "2x2", None, True),
    ],
    ids=str,
)
def test_the_gradient_of_an_adapter(tmp_path, family, mesh, targets, frozen):
    folder = tiny.write_model(tmp_path, MODELS[family], tokenizer=False)
    with jaxllm.LLM(folder, mesh=mesh, **SMALL) as llm:
        apply, params = llm.differentiable(frozen)
        adapter = llm.new_adapter(3, targets)
        adapter = moved(adapter | llm.new_adapter(5, next(iter(adapter)).removesuffix(".lora_A.weight")))
        ours, our_logits = jax.jit(jax.grad(loss_of(apply), argnums=1, has_aux=True))(params, adapter)
    logits, theirs = with_peft(folder, adapter)
    np.testing.assert_allclose(our_logits, logits, atol=1e-3)
    assert_close(ours, theirs)


@pytest.mark.parametrize(("kernels", "tolerance"), [("native", 0.1), slow("xla", 1e-3)])
def test_an_adapter_on_quantized_weights(tmp_path, tiny_llama, kernels, tolerance, monkeypatch):
    """The native kernels round activations to int8 too, each path in its own way: 0.04 off here, and 0.11 with VNNI."""
    monkeypatch.setenv(PATH_VARIABLE, "portable")
    twin, tensors = tiny.write_model(tmp_path, tiny.LLAMA, tokenizer=False), load_file(tiny_llama / "model.safetensors")
    tensors |= {name: INT8.decode(INT8.encode(w), w.shape[1]) for name, w in tensors.items() if w.ndim == 2}
    save_file({name: np.ascontiguousarray(w) for name, w in tensors.items()}, twin / "model.safetensors")
    with jaxllm.LLM(tiny_llama, mesh="1x2", kernels=kernels, quantize="int8", **SMALL) as llm:
        (apply, params), adapter = llm.differentiable(), moved(llm.new_adapter(4, ["v_proj", "o_proj"]))
        ours, _ = jax.jit(jax.grad(loss_of(apply), argnums=1, has_aux=True))(params, adapter)
        with pytest.raises(jaxllm.InvalidArgument, match="quantized; train an adapter"):
            jax.grad(loss_of(apply), has_aux=True, allow_int=True)(params)
        with pytest.raises(jaxllm.InvalidArgument, match="quantized; train an adapter"):
            llm.differentiable(frozen=False)
    assert_close(ours, with_peft(twin, adapter)[1], tolerance)


def test_a_new_adapter_changes_nothing(llm, tiny_llama):
    (apply, params), adapter = llm.differentiable(frozen=True), llm.new_adapter(2, ["q_proj"], seed=1)
    np.testing.assert_allclose(apply(params, IDS, adapter)[0], reference_logits(tiny_llama, IDS[0].tolist()), atol=1e-3)
    name = "model.layers.3.self_attn.q_proj.lora_A.weight"
    again, other = (llm.new_adapter(2, ["q_proj"], seed)[name] for seed in (1, 2))
    assert len(adapter) == 8 and (adapter[name] == again).all() and (adapter[name] != other).all()
    for arguments, message in [((0,), "rank"), ((2, ["proj"]), "choose from .*q_proj"), ((2, []), "targets")]:
        with pytest.raises(jaxllm.InvalidArgument, match=message):
            llm.new_adapter(*arguments)
    assert jnp.isnan(apply(params, jnp.array(IDS).at[1, 0].set(tiny.VOCAB), adapter)).all(axis=(1, 2)).tolist() == [
        0,
        1,
    ]


def test_a_model_too_large_to_train_is_frozen_and_not_copied(llm, monkeypatch):
    monkeypatch.setattr(applying, "free_memory", lambda mesh: 1000)
    apply, params = llm.differentiable()
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (params, llm._runner.params)), strict=True))
    with pytest.raises(jaxllm.InvalidArgument, match=r"1\.00 kB is free"):
        jax.grad(loss_of(apply), has_aux=True, allow_int=True)(params)


def test_bad_arguments(llm):
    apply, params = llm.differentiable()
    lacking = {name: array for name, array in params.items() if name != UP}
    for arguments, message in [
        ((lacking, IDS), f"lacks {UP}"),
        ((params | {UP + "s": 0}, IDS), f"nearest is {UP}"),
        ((params | {UP: params[UP].T}, IDS), r"needs \[150, 72\]"),
        ((IDS, params), "the input of apply"),
        ((params, IDS[0]), r"\[batch, tokens\]"),
        ((params, [[1, 2], [3]]), "cannot be read as an array"),
        ((params, -IDS), "from 0 to 330"),
        ((params, IDS, "name"), "a mapping from peft's names"),
    ]:
        with pytest.raises(jaxllm.InvalidArgument, match=message):
            apply(*arguments)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rules", [slow({"heads": None}), slow({"kv_heads": None, "mlp": None})], ids=str)
def test_an_adapter_follows_partition_rules(tiny_llama, rules):
    with jaxllm.LLM(tiny_llama, mesh="1x3", partition_rules=rules, dtype="float32", **SMALL) as llm:
        (apply, params), adapter = llm.differentiable(True), moved(llm.new_adapter(3))
        ours, _ = jax.jit(jax.grad(loss_of(apply), argnums=1, has_aux=True))(params, adapter)
        llm.add_adapter("own", adapter)
        served = llm.generate(IDS[0], adapter="own", max_tokens=1, temperature=0, logprobs=0)
    logits, theirs = with_peft(tiny_llama, adapter)
    np.testing.assert_allclose(served.logprobs, jax.nn.log_softmax(logits[0, -1]).max(), atol=1e-3)
    assert_close(ours, theirs)
