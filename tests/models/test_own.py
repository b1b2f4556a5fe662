"""A user's architecture, examples/starcoder2.py, against transformers; and what `register` and `--import` refuse."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxllm
from benchmarks.cluster import Cluster, until
from jaxllm import InvalidArgument, layers
from jaxllm.cli.main import cli
from jaxllm.models import importing, registry
from jaxllm.models.hf_config import read_config
from tests import tiny
from tests.cluster.processes import JAXLLM, cluster_flags, run_together
from tests.models.parity import PROMPTS, check
from tests.oracle import reference_greedy, reference_logits

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "starcoder2.py"
CONFIG = tiny.ENDS | {
    "model_type": "starcoder2",
    "architectures": ["Starcoder2ForCausalLM"],
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
    "sliding_window": 7,
}
SMALL = {"dtype": "float32", "max_step_tokens": 4, "kv_cache_tokens": 128}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
TRAP = "open(__file__ + '.ran', 'w').close()\n"


def forget():
    registry.REGISTERED.clear()
    importing.import_installed.cache_clear()
    for name in [name for name in sys.modules if name.startswith("starcoder2")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def nothing_registered():
    yield
    forget()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    runpy.run_path(str(EXAMPLE))
    folder = tiny.write_model(tmp_path_factory.mktemp("starcoder2"), CONFIG)
    forget()
    return folder


@pytest.fixture
def starcoder2():
    return runpy.run_path(str(EXAMPLE))["Starcoder2"]


def config_in(folder):
    return read_config(lambda name: folder / name if (folder / name).exists() else None)


def run(*arguments):
    cli.main(list(map(str, arguments)), standalone_mode=False)


def install(folder, target):
    (info := folder / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[jaxllm.architectures]\nstarcoder2 = {target}\n")


@pytest.mark.parametrize(
    ("mesh", "changes"),
    [
        ("2x4", {}),
        pytest.param("1x1", {"use_bias": False, "tie_word_embeddings": False}, marks=pytest.mark.slow),
        pytest.param("3x3", {"sliding_window": None, "norm_epsilon": 0.1, "head_dim": 8}, marks=pytest.mark.slow),
    ],
)
def test_it_matches_transformers(starcoder2, tmp_path, mesh, changes):
    check(tiny.write_model(tmp_path, CONFIG, tokenizer=False, **changes), PROMPTS, 8, mesh=mesh)


def test_the_example_and_the_commands_agree_on_int8(model, tmp_path, monkeypatch, capsys):
    run("convert", model, tmp_path / "int8", "--quantize=int8", "--import", EXAMPLE)
    run("plan", tmp_path / "int8", "--memory=1GB", "--devices=2", "--import", EXAMPLE)
    assert "(3 layers, int8)" in capsys.readouterr().out
    with jaxllm.LLM(tmp_path / "int8", max_step_tokens=16) as llm:
        text, logits = llm.generate("def fibonacci(n):", max_tokens=32, temperature=0).text, llm.logits(PROMPTS[2])
    exact = reference_logits(model, PROMPTS[2])
    assert 0 < np.linalg.norm(logits - exact) < 0.05 * np.linalg.norm(exact)
    forget()
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(model)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.slow
def test_it_is_calibrated_and_differentiated(model, starcoder2, tmp_path):
    run("convert", model, tmp_path / "int4", "--quantize=int4", "--calibrate")
    with jaxllm.LLM(tmp_path / "int4", mesh="1x2") as llm:
        assert np.corrcoef(llm.logits(PROMPTS[2]).ravel(), reference_logits(model, PROMPTS[2]).ravel())[0, 1] > 0.9
    with jaxllm.LLM(model, **SMALL) as llm:
        apply, params = llm.differentiable()
        logits = apply(params, llm.embed(PROMPTS[2])[None])[0]
        np.testing.assert_allclose(logits, reference_logits(model, PROMPTS[2]), atol=1e-3)


def test_the_layers_need_no_jax_until_one_is_used():
    code = "import sys, jaxllm.layers; from jaxllm import register; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
    documented = (ROOT / "docs/adding-a-model.md").read_text()
    assert all(getattr(layers, name) and re.search(rf"`[^`]*\b{name}\b", documented) for name in layers.__all__)
    with pytest.raises(ImportError):
        from jaxllm.layers import Convolution  # noqa: F401


def test_an_unknown_type_names_the_ways_in(model):
    with pytest.raises(InvalidArgument, match=r"starcoder2\) is not supported.*jaxllm.register.*--import"):
        jaxllm.LLM(model)


def test_its_classes_may_have_any_name_but_that_of_another_task(starcoder2, tmp_path):
    assert config_in(tiny.write_model(tmp_path, CONFIG, architectures=["CodeNetV2"], tokenizer=False)).use_bias
    with pytest.raises(InvalidArgument, match="ForTokenClassification"):
        tiny.write_model(tmp_path, CONFIG, architectures=["Starcoder2ForTokenClassification"])


def test_a_class_that_is_defined_again_takes_over_but_not_from_open_models(model):
    def cell(factor):
        @jaxllm.register(replace=not registry.REGISTERED["starcoder2"].decoder.__name__.startswith("Scaled"))
        class Scaled(starcoder2):
            def leave(self, x, shard):
                return super().leave(x, shard) * factor

    def first_logprob():
        return jaxllm.generate([5], model=model, max_tokens=1, temperature=0, logprobs=0, **SMALL).logprobs[0]

    starcoder2 = runpy.run_path(str(EXAMPLE))["Starcoder2"]
    cell(0)
    assert first_logprob() == pytest.approx(-np.log(tiny.VOCAB))
    earlier = config_in(model)
    cell(1)
    exact = reference_logits(model, [5])[0]
    assert first_logprob() == pytest.approx(exact.max() - np.logaddexp.reduce(exact), abs=1e-3)
    jaxllm.unload()
    old, new = (type(registry.build_model(replace(each, norm_eps=0.5))) for each in (earlier, config_in(model)))
    assert old is earlier.user_code.decoder is not new


def test_another_class_or_a_built_in_one_is_replaced_only_on_request(starcoder2, tiny_llama):
    with pytest.raises(InvalidArgument, match=r"starcoder2 belongs to .*Starcoder2; .*replace=True"):
        jaxllm.register(type("Other", (starcoder2,), {}))
    mine = type("Mine", (layers.Llama,), {"model_type": "llama"})
    with pytest.raises(InvalidArgument, match="llama belongs to a built-in"):
        jaxllm.register(mine)
    assert not isinstance(registry.build_model(config_in(tiny_llama)), mine)
    assert jaxllm.register(mine, replace=True) is mine
    assert isinstance(registry.build_model(config_in(tiny_llama)), mine)


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        ("object", {}, "subclass of jaxllm.layers.Decoder"),
        ("Decoder", {}, r"model_type.*prefix.*define read_config\(cls, settings\).*define block\(self, x, attend, sh"),
        ("Llama", {}, "set model_type"),
        ("Llama", {"model_type": "a", "ignored": "*.bias"}, r"ignored must be a tuple, such as \('\*.bias',\)"),
        ("Llama", {"model_type": "a", "read_config": lambda cls, settings: 0}, "must be a @classmethod"),
        ("Llama", {"model_type": "a", "block": lambda self, x: x}, r"block must take \(self, x, attend, shard\)"),
    ],
)
def test_a_wrong_class_is_refused(base, members, message):
    with pytest.raises(InvalidArgument, match=message):
        jaxllm.register(type("Mine", (getattr(layers, base, object),), members))
    assert not registry.REGISTERED


def declaring(**attributes):
    def init(self, config):
        layers.Llama.__init__(self, config)
        for name, make in attributes.items():
            setattr(self, name, nnx.data(make()))

    return {"__init__": init}


def reading(change):
    return {"read_config": classmethod(lambda cls, settings: change(layers.Llama.read_config(settings)))}


def twice(self, x, attend, shard):
    return layers.Llama.block(self, layers.Llama.block(self, x, attend, shard), attend, shard)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (reading(vars), "must return a ModelConfig"),
        (reading(lambda config: replace(config, windows=[1] * 4)), "windows as .* use a tuple"),
        (reading(lambda config: replace(config, windows=(8,))), "1 windows for 4 layers"),
        ({"__init__": lambda self, config: None}, "must set self.config"),
        (declaring(vocabulary=lambda: None), "must set self.vocabulary"),
        (declaring(extra=lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))), "holds an array as extra.bias"),
        (declaring(extra=lambda: jnp.ones(2)), "holds an array as extra"),
        (declaring(extra=lambda: layers.Vector("{}.a", "width")), "the axis 'width'; use one of vocab"),
        (declaring(up=lambda: layers.Linear(layers.Stored("{}.a", "mlp"), columns="hidden", role="in")), "role 'in'"),
        ({"block": twice}, "must call attend once, but called it 2 times"),
        ({"block": lambda self, x, attend, shard: attend(x, x, x)}, "use self.split_heads"),
        ({"block": lambda *arguments: [layers.Llama.block(*arguments)]}, "must return an array.*got list"),
    ],
)
def test_a_wrong_model_is_refused(tiny_llama, members, message):
    jaxllm.register(type("Mine", (layers.Llama,), {"model_type": "llama", **members}), replace=True)
    with pytest.raises(jaxllm.JaxllmError, match=f"Mine.*{message}"), jaxllm.LLM(tiny_llama, **SMALL) as llm:
        llm.generate([5], max_tokens=1)


@pytest.mark.parametrize("way", ["module", "file", "shadowed file", "class entry", "module entry", "plain entry"])
def test_the_ways_to_import_it(model, tmp_path, monkeypatch, way):
    source = EXAMPLE.read_text()
    plain = source.replace("@jaxllm.register\n", "")
    (tmp_path / "starcoder2.py").write_text(plain if way == "plain entry" else source)
    if "entry" in way:
        install(tmp_path, "starcoder2" if way == "module entry" else "starcoder2:Starcoder2")
    if "file" in way:  # it imports its neighbour
        (file := tmp_path / ("json.py" if way == "shadowed file" else "starcoder2 too.PY")).write_text(
            "import starcoder2"
        )
        importing.import_architectures([str(file), str(tmp_path / "starcoder2.py")])
        assert sys.modules["json"] is json and str(tmp_path) not in sys.path
    else:
        monkeypatch.syspath_prepend(tmp_path)
        importing.import_architectures(["starcoder2"] * (way == "module"))
    assert config_in(model).windows == (7, 7, 7)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("starcoder2_absent", None, "no such module; install it, or give the path"),
        ("absent.py", None, "absent.py is not a .py file"),
        ("starcoder2.py", "\nimport starcoder2_absent", r"No module named 'starcoder2_absent' \(.*2.py, line 2\)"),
        ("starcoder2.py", "def f(:", r"SyntaxError.*line 1"),
        ("starcoder2.py", "", "registered no architecture; put @jaxllm.register"),
    ],
)
def test_a_wrong_import_is_refused(model, tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(tmp_path)
    if source is not None:
        Path(name).write_text(source)
    with pytest.raises(InvalidArgument, match=message):
        run("plan", model, "--memory=1GB", "--import", name)


def test_a_broken_package_stops_no_other_model(tiny_llama, tmp_path, monkeypatch, caplog):
    install(tmp_path, "starcoder2_absent:Model")
    monkeypatch.syspath_prepend(tmp_path)
    assert config_in(tiny_llama).model_type == "llama"
    assert "skipped the entry point starcoder2 = starcoder2_absent:Model" in caplog.text


def test_no_code_runs_from_a_models_folder_even_on_the_path(model, tmp_path, monkeypatch):
    folder, names = shutil.copytree(model, tmp_path / "model"), ("starcoder2", "starcoder2_model", "__init__")
    for name in names:
        (folder / f"{name}.py").write_text(TRAP)
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"), "starcoder2_model.Model")
    install(folder, "starcoder2:Model")
    install(tmp_path, "starcoder2_model:Model")  # an installed package, whose module the folder would shadow
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", path := ["", str(folder), str(tmp_path), *sys.path])
    before = path.copy()
    for model_type in ("starcoder2", "starcoder2_model:Model", "starcoder2_model.py"):
        (folder / "config.json").write_text(json.dumps(CONFIG | {"auto_map": classes, "model_type": model_type}))
        with pytest.raises(InvalidArgument, match="is not supported"):
            jaxllm.LLM(".")
    with pytest.raises(InvalidArgument, match="no such module"):
        importing.import_architectures(["starcoder2"])
    (folder / "config.json").write_text(json.dumps(CONFIG | {"auto_map": classes}))
    run("convert", ".", tmp_path / "converted", "--import", EXAMPLE)
    with jaxllm.LLM(".", **SMALL) as llm:
        assert llm.tokenize("Hello")
    assert not [*folder.glob("*.ran"), *(tmp_path / "converted").rglob("*.py")] and sys.path == before


@pytest.mark.parametrize("changing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workers_run_only_their_own_copy_and_notice_a_change(model, tmp_path, changing):
    """The change swaps two tensors of one shape, so slices that were kept for the first code would fit the second."""
    source, file = EXAMPLE.read_text(), tmp_path / "starcoder2.py"
    file.write_text(source)
    (tmp_path / "worker.yaml").write_text(f"import: [{file}]\nheartbeat-interval: 0.4\nmemory: 1GB\nthreads: 1\n")
    flags = model, *FLAGS, "--no-rehearse", "--import", file
    with Cluster(tmp_path, *flags) as cluster, jaxllm.Client(cluster.addresses, timeout=300) as client:
        cluster.start_worker("a", "--config", tmp_path / "worker.yaml")
        cluster.leader.ready()
        assert client.generate(PROMPTS[2], **GREEDY).token_ids == reference_greedy(model, PROMPTS[2], 8)
        if not changing:
            return
        slices = tmp_path / "a/cache/jaxllm/slices"
        kept = until(lambda: not any(slices.glob("*.part")) and len(os.listdir(slices)))
        cluster.leader.stop()
        file.write_text(
            source.replace(
                'prefix = "model."', 'prefix = "model."\n    renamed = (("k_", "V"), ("v_", "k_"), ("V", "v_"))'
            )
        )
        cluster.start_leader(*flags)
        cluster.leader.wait_for("this worker runs starcoder2 models with code with the checksum .* same --import")
        assert cluster.leader.wait() == 2
        cluster.workers["a"].terminate()
        cluster.start_leader(*flags)
        cluster.start_worker("a", "--config", tmp_path / "worker.yaml")
        cluster.leader.ready()
        importing.import_architectures([str(file)])
        with jaxllm.LLM(model, **SMALL) as llm:
            changed = llm.generate(PROMPTS[2], **GREEDY).token_ids
        assert client.generate(PROMPTS[2], **GREEDY).token_ids == changed != reference_greedy(model, PROMPTS[2], 8)
        assert len(os.listdir(slices)) == 2 * kept


@pytest.mark.slow
def test_a_worker_needs_an_import_or_an_entry_point(model, tmp_path):
    flags = model, *FLAGS, "--no-rehearse", "--min-workers=2", "--mesh=1x2", "--import", EXAMPLE
    with Cluster(tmp_path, *flags) as cluster, jaxllm.Client(cluster.addresses, timeout=300) as client:
        cluster.start_worker("a", "--import", EXAMPLE)
        cluster.start_worker("b")
        cluster.leader.wait_for("worker 'b'.* is not supported.* with --import")
        assert cluster.leader.wait() == 2
        cluster.workers["b"].terminate()
        shutil.copy(EXAMPLE, tmp_path / "b")  # where `python -m` looks
        install(tmp_path / "b", "starcoder2:Starcoder2")
        cluster.start_leader(*flags)
        cluster.start_worker("b")
        cluster.serves_on("ab")
        assert client.generate(PROMPTS[2], **GREEDY).token_ids == reference_greedy(model, PROMPTS[2], 8)


@pytest.mark.slow
def test_the_processes_of_a_mesh_compare_their_code(model, tmp_path):
    (other := tmp_path / "starcoder2.py").write_text(EXAMPLE.read_text().replace("x += self.out", "x -= self.out"))
    command = [*JAXLLM, "generate", "Hello", "--model", model, "--mesh=2x1", "--max-tokens=4", *FLAGS, "--import"]
    pairs = zip((EXAMPLE, other), cluster_flags(2), strict=True)
    for ended in run_together([[*command, file, *flags] for file, flags in pairs]):
        assert ended.returncode == 2 and "the model's user_code: process 0 has Starcoder2 with checksum" in ended.stderr


@pytest.mark.slow
def test_a_worker_refuses_a_module_that_starts_jax(tmp_path):
    (file := tmp_path / "eager.py").write_text(EXAMPLE.read_text() + "import jax.numpy as jnp\nONES = jnp.ones(2)\n")
    (ended,) = run_together([[*JAXLLM, "worker", "--join", cluster_flags(1)[0][1], "--import", file]])
    assert ended.returncode == 2 and "started JAX's devices" in ended.stderr
