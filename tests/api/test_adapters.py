"""Adapters that requests name, against peft."""

import contextlib
import copy
import logging
import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import jaxllm
from jaxllm import InvalidArgument, Sampling
from tests import tiny
from tests.models.families import CONFIGS
from tests.oracle import reference, reference_logits
from tests.weights.adapters import IDS, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SMALL = {"dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 512}
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
SETTINGS = {
    "all": {"target_modules": "all-linear"},
    "qv": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1, 3]},
    "ranks": {"target_modules": ["down_proj", "k_proj"], "use_rslora": True, "rank_pattern": {"down_proj": 11}},
}
Q = "model.layers.0.self_attn.q_proj"


def with_peft(base, folder):
    return pytest.importorskip("peft").PeftModel.from_pretrained(copy.deepcopy(reference(base)), folder).eval()


def greedy(model, ids):
    prompt = pytest.importorskip("torch").tensor([ids])
    output = model.generate(input_ids=prompt, attention_mask=prompt * 0 + 1, max_new_tokens=6, eos_token_id=None)
    return output[0, len(ids) :].tolist()


def arrays_of(folder):
    """`train` has a rank of 4 and an alpha of 6."""
    return {
        name: x * (1.5 if "lora_B" in name else 1)
        for name, x in load_file(folder / "adapter_model.safetensors").items()
    }


@contextlib.contextmanager
def compiling_nothing(caplog):
    caplog.clear()
    jax.config.update("jax_log_compiles", True)  # for the engine's thread too
    try:
        with caplog.at_level(logging.WARNING):
            yield
    finally:
        jax.config.update("jax_log_compiles", False)
    assert not [record for record in caplog.records if "ompil" in record.getMessage()]


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in SETTINGS}
    return folders, {name: train(tiny_llama, folders[name], **SETTINGS[name]) for name in SETTINGS}


@pytest.fixture(scope="module")
def llm(tiny_llama, trained):
    """With fewer slots than adapters."""
    with jaxllm.LLM(tiny_llama, mesh="2x3", adapters=trained[0], max_adapters=2, **SMALL) as loaded:
        yield loaded


def test_logits_and_scores_equal_peft(llm, tiny_llama, trained):
    for name, expected in {**trained[1], None: reference_logits(tiny_llama, IDS)}.items():
        np.testing.assert_allclose(llm.logits(IDS, adapter=name), expected, atol=1e-4)
        scores = np.asarray(jax.nn.log_softmax(expected))[range(len(IDS) - 1), IDS[1:]]
        np.testing.assert_allclose(llm.score(IDS, adapter=name).logprobs, scores, atol=1e-4)


def test_steps_mix_adapters_and_more_than_the_slots_take_turns(llm, tiny_llama, trained, monkeypatch):
    models = {name: with_peft(tiny_llama, folder) for name, folder in trained[0].items()} | {
        None: reference(tiny_llama)
    }
    names, prompts = [*models] * 2, [IDS[:3]] * 4 + [IDS[:5]] * 4
    steps, submit = [], llm._runner.submit
    monkeypatch.setattr(llm._runner, "submit", lambda step: (steps.append(step), submit(step)))
    answers = llm.generate(prompts, sampling=[Sampling(adapter=name, **GREEDY) for name in names])
    expected = [greedy(models[name], ids) for name, ids in zip(names, prompts, strict=True)]
    assert [answer.token_ids for answer in answers] == expected and len({*map(tuple, expected)}) > 5
    assert any({1, 2} <= set(step.adapters) for step in steps)


def test_a_prefix_is_shared_only_under_the_same_factors(llm, trained):
    def cached(adapter):
        return llm.generate(tiny.random_ids(40, 7), adapter=adapter, **GREEDY).usage.cached_tokens

    assert [cached(None), cached("all"), cached("qv"), cached("all"), cached(None)] == [0, 0, 0, 32, 32]
    llm.add_adapter("new", arrays_of(trained[0]["all"]))
    assert cached("new") == 32
    llm.add_adapter("new", trained[0]["ranks"])
    assert cached("new") == 0
    llm.remove_adapter("new")


def test_sharded_arrays_are_added_with_nothing_compiled(llm, trained, caplog):
    sharding = NamedSharding(llm.mesh, PartitionSpec("stage"))
    arrays = {name: jax.device_put(x, sharding) for name, x in arrays_of(trained[0]["all"]).items()}
    llm.logits(IDS)
    with compiling_nothing(caplog):
        llm.add_adapter("arrays", arrays)
        for name in ("qv", "ranks"):  # which leaves it no slot
            llm.logits(IDS, adapter=name)
        np.testing.assert_allclose(llm.logits(IDS, adapter="arrays"), trained[1]["all"], atol=1e-4)
    llm.remove_adapter("arrays")
    assert llm.adapters == list(SETTINGS)


def test_streams_and_sessions_keep_the_adapter_that_they_began_with(llm, trained):
    options = GREEDY | {"max_tokens": 40}
    expected = llm.generate(IDS, adapter="all", **options).token_ids
    llm.add_adapter("brief", trained[0]["all"])
    with llm.session(adapter="brief") as session:
        stream, first = llm.stream(IDS, adapter="brief", **options), session.forward(IDS[:9])
        llm.add_adapter("brief", trained[0]["qv"])
        llm.remove_adapter("brief")
        assert [token for chunk in stream for token in chunk.token_ids] == expected
        llm.generate([IDS] * 2, sampling=[Sampling(adapter=name, **GREEDY) for name in ("qv", "ranks")])
        hidden = np.concatenate([first, session.forward(IDS[9:])])
    np.testing.assert_allclose(llm.head(hidden), trained[1]["all"], atol=1e-4)
    with pytest.raises(InvalidArgument, match=r"no adapter 'brief'; the adapters are \['all', 'qv', 'ranks'\]"):
        llm.generate(IDS, adapter="brief")


def test_embeddings_and_gradients_equal_peft(llm, tiny_llama, trained):
    torch, model = pytest.importorskip("torch"), with_peft(tiny_llama, trained[0]["all"])
    x = torch.tensor(llm.embed(IDS)[None], requires_grad=True)
    outputs = []
    model.get_decoder().layers[-1].register_forward_hook(lambda _, given, out: outputs.append(out))
    final = model.get_decoder()(inputs_embeds=x).last_hidden_state[0].detach().numpy()
    np.testing.assert_allclose(llm.embeddings(IDS, normalize=False, adapter="all"), final.mean(0), atol=1e-4)
    grad = np.random.default_rng(0).normal(size=final.shape).astype(np.float32)
    outputs[0].backward(torch.tensor(grad)[None])
    np.testing.assert_allclose(llm.backward(llm.embed(IDS), grad, adapter="all"), x.grad[0], rtol=1e-3, atol=1e-2)


def test_an_adapter_s_own_chat_template_is_used(llm, tiny_llama, tmp_path):
    train(tiny_llama, tmp_path, **SETTINGS["qv"])
    (tmp_path / "chat_template.jinja").write_text("Hello {{ messages[0].content }}")
    llm.add_adapter("own", tmp_path)
    messages = [{"role": "user", "content": "world"}]
    assert llm.chat(messages, adapter="own", max_tokens=1).prompt_token_ids == llm.tokenize("Hello world")
    assert llm.tokenize(messages, adapter="own") == llm.tokenize("Hello world") != llm.tokenize(messages, adapter="qv")
    llm.remove_adapter("own")


def test_a_merged_adapter_s_template_holds_for_a_named_one_that_has_none(tiny_llama, tmp_path):
    for name in ("merged", "named"):
        train(tiny_llama, tmp_path / name, **SETTINGS["qv"])
    (tmp_path / "merged/chat_template.jinja").write_text("Hello {{ messages[0].content }}")
    (tmp_path / "named/tokenizer.json").write_bytes((tiny_llama / "tokenizer.json").read_bytes())
    with jaxllm.LLM(tiny_llama, adapter=tmp_path / "merged", adapters={"a": tmp_path / "named"}, **SMALL) as llm:
        assert llm.tokenize([{"role": "user", "content": "world"}], adapter="a") == llm.tokenize("Hello world")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, r"is DoRA.*load it with adapter="),
        ({"target_modules": ["lm_head"]}, r"changes lm_head.weight"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, r"replaces .*norm.weight"),
        ({f"{Q}.lora_A.weight": np.ones((2, 72))}, "without its other factor"),
        ({f"{Q}.lora_A.weight": np.ones((72, 2)), f"{Q}.lora_B.weight": np.ones((2, 72))}, r"must be \[rank, 72\]"),
        ({f"{Q}.lora_A.weight": np.ones((2, 72)), f"{Q}.lora_B.weight": np.full((72, 2), 1e300)}, "NaN or infinity"),
        ({f"{Q}.lora_A.weight": np.ones((513, 72)), f"{Q}.lora_B.weight": np.ones((72, 513))}, "the limit is 512"),
        ({f"{Q}x.lora_A.weight": np.ones((2, 72))}, f"the nearest is {Q}"),
        ({f"{Q}.weight": np.ones((72, 72))}, "must end in lora_A.weight"),
        ("./nowhere", "cannot open the adapter"),
        (7, "source must be a folder"),
    ],
)
def test_what_cannot_be_added_changes_nothing(llm, tiny_llama, trained, tmp_path, source, message):
    if isinstance(source, dict) and "target_modules" in source:
        train(tiny_llama, tmp_path, **source)
        source = tmp_path
    with pytest.raises(InvalidArgument, match=message):
        llm.add_adapter("qv", source)
    np.testing.assert_allclose(llm.logits(IDS, adapter="qv"), trained[1]["qv"], atol=1e-4)


def test_a_script_makes_room_unless_it_has_stated_a_rank(tiny_llama, trained):
    arrays = arrays_of(trained[0]["all"])
    wide = {name: np.concatenate([x] * 5, axis=int("lora_B" in name)) / 5**0.5 for name, x in arrays.items()}
    with jaxllm.LLM(tiny_llama, **SMALL) as llm:
        llm.add_adapter("narrow", arrays)
        expected = llm.generate(IDS, adapter="narrow", **GREEDY | {"max_tokens": 200}).token_ids
        stream = llm.stream(IDS, adapter="narrow", **GREEDY | {"max_tokens": 200})
        first = next(stream)
        llm.add_adapter("wide", wide)
        assert [token for chunk in [first, *stream] for token in chunk.token_ids] == expected
        np.testing.assert_allclose(llm.logits(IDS, adapter="wide"), trained[1]["all"], atol=1e-4)
    with pytest.raises(InvalidArgument, match="'wide' has the rank 20, but the limit is 7; raise max_adapter_rank"):
        jaxllm.LLM(tiny_llama, adapters={"wide": wide}, max_adapter_rank=7)


@pytest.mark.parametrize(
    ("quantize", "kernels"), [("int4", "native"), pytest.param("int8", "xla", marks=pytest.mark.slow)]
)
def test_quantized_weights_equal_peft_on_the_same_rounded_weights(tiny_llama, trained, quantize, kernels):
    torch, model = pytest.importorskip("torch"), with_peft(tiny_llama, trained[0]["all"])
    options = {"quantize": quantize, "kernels": kernels, "adapters": {"all": trained[0]["all"]}, "max_step_tokens": 16}
    with jaxllm.LLM(tiny_llama, mesh="1x2", **options) as llm:
        found, plain = llm.logits(IDS, adapter="all"), llm.logits(IDS)
        formats = {
            t.name: s.format
            for own in llm._runner.network.loader.formats.values()
            for s in own
            for t in s.declaration.tensors
        }
    for name, weight in model.get_base_model().named_parameters():
        declared = re.sub(r"\.\d+\.", ".{}.", name.removeprefix("model.").replace(".base_layer", ""))
        if (format := formats.get(declared)) and format.quantized:
            weight.data = torch.tensor(format.decode(format.encode(weight.detach().numpy()), weight.shape[1]))
        elif "lora_" in name:  # the engine holds A, and B with its scale, as bfloat16
            scale = 1.5 if "lora_B" in name else 1
            weight.data = (weight * scale).bfloat16().float() / scale
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
        with model.disable_adapter():
            rounding = np.abs(plain - model(torch.tensor([IDS])).logits[0].numpy()).mean()  # of activations and cache
    assert np.abs(found - expected).mean() < 1.5 * rounding < 0.2 * np.abs(plain - expected).mean()


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (tiny.BLOOM, {"mesh": "1x4", "kernels": "xla"}),
        *(
            pytest.param(config, {"mesh": mesh}, marks=pytest.mark.slow)
            for config in (tiny.LLAMA, tiny.BLOOM, tiny.OPT, tiny.GPT2, *CONFIGS.values())
            for mesh in ("1x1", "2x4")
        ),
    ],
    ids=lambda value: value.get("model_type") or value["mesh"],
)
def test_every_architecture_equals_peft(tmp_path, config, options):
    base = tiny.write_model(tmp_path / "base", config, tokenizer=False)
    experts = "moe" in config["model_type"] or config["model_type"] in ("mixtral", "gpt_oss")
    targets = ["q_proj", "k_proj", "o_proj"] if experts else "all-linear"
    expected = train(base, tmp_path / "lora", target_modules=targets)
    with jaxllm.LLM(base, adapters={"a": tmp_path / "lora"}, **SMALL, **options) as llm:
        np.testing.assert_allclose(llm.logits(IDS, adapter="a"), expected, atol=2e-4)
