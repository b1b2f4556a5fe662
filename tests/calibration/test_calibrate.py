import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

import jaxllm
from jaxllm.base.errors import InvalidArgument
from jaxllm.calibration import calibrate, sweep, writing
from jaxllm.calibration.calibrate import Calibration
from jaxllm.calibration.sweep import Sweep
from jaxllm.calibration.work import Work
from jaxllm.cli.main import main
from jaxllm.kernels.formats import FLOAT32, INT4, INT8
from jaxllm.models.hf_config import read_config
from jaxllm.weights.convert import convert
from jaxllm.weights.locate import open_source
from jaxllm.weights.source import Slice
from jaxllm.weights.tensors import SavedTensors
from tests import tiny
from tests.models.families import CONFIGS, in_mxfp4
from tests.weights.gguf import rewriting
from tests.weights.test_mixed import write_mixed

SMALL = {"max_step_tokens": 16, "kv_cache_tokens": 96}
TEXT = "".join(f"Line {n}: the café's {n * n} quick foxes.\n" for n in range(150))
FAMILIES = CONFIGS | {"llama": tiny.LLAMA, "bloom": tiny.BLOOM, "gpt2": tiny.GPT2}
FAMILIES |= {"opt": tiny.OPT | {"word_embed_proj_dim": 40, "do_layer_norm_before": False}}
FAMILIES["gpt_oss"] = FAMILIES["gpt_oss"] | {"num_hidden_layers": 2, "hidden_size": 72}
SAMPLES, LENGTH = 64, 16
GGUF = Path(__file__).parents[1] / "weights/gguf/samples"


@pytest.fixture(scope="module", autouse=True)
def short_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "SAMPLES", SAMPLES)
        patch.setattr(calibrate, "LENGTH", LENGTH)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), tiny.LLAMA, num_hidden_layers=3)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "mine.txt").write_text(TEXT, "utf-8")
    return path


@pytest.fixture(scope="module")
def on_text(model, text, tmp_path_factory):
    return calibrated(model, tmp_path_factory.mktemp("on_text"), text)


def calibrated(model, folder, text=None):
    convert(source := open_source(model), folder, "int4", Calibration(source, text))
    return folder


def tensors_of(model):
    return SavedTensors(read_config((source := open_source(model)).file), source)


def stored(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("weights/*/c.*")}


def values(tensors, name, format=FLOAT32):
    return tensors.read(Slice(name, range(tensors.declared[name].shape[0])), format)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["convert", *map(str, arguments)])
    return ended.value.code, capsys.readouterr().err


def interrupt(monkeypatch, model, folder, text, entry="blocks/layers.1.mlp.down_proj.weight"):
    """Ctrl-C just before an entry is saved."""
    save = Work.save

    def saving(work, name, *arrays):
        if name == entry:
            raise KeyboardInterrupt
        save(work, name, *arrays)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Work, "save", saving)
        calibrated(model, folder, text)


def test_the_command_writes_a_closer_checkpoint_of_the_same_form(model, tmp_path, capsys):
    assert run(capsys, model, tmp_path / "calibrated", "--quantize", "int4", "--calibrate")[0] == 0
    convert(open_source(model), tmp_path / "plain", "int4")
    folders = tmp_path / "calibrated", tmp_path / "plain"
    ours, plain = (json.loads((folder / "jaxllm.json").read_text()) | {"id": 0} for folder in folders)
    assert ours == plain | {"calibrated": True} and "calibrated" not in plain
    assert sorted(os.listdir(folders[0])) == sorted(os.listdir(folders[1]))

    def outputs(folder):  # with nothing to round, a sweep is a forward pass, as the tests of the families show
        unseen = Sweep(tensors_of(folder), set(), np.reshape(tiny.random_ids(SAMPLES * LENGTH), (SAMPLES, -1)))
        x = unseen.enter()
        for layer in range(3):
            x = unseen.block(layer, x)[0]
        return x

    exact = outputs(model)
    assert np.square(outputs(folders[0]) - exact).sum() < 0.8 * np.square(outputs(folders[1]) - exact).sum()


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f != "gpt_oss")) for f in FAMILIES])
def test_a_sweep_runs_the_float_model_beside_the_one_that_is_stored(family, tmp_path):
    folder = tiny.write_model(tmp_path / "model", FAMILIES[family], tokenizer=False)
    tensors, samples = tensors_of(folder), np.reshape(tiny.random_ids(SAMPLES * LENGTH), (SAMPLES, -1))
    wanted = {name for name, tensor in tensors.declared.items() if tensor.role in ("qkv", "out", "up", "down")}
    passing, rounded = Sweep(tensors, wanted, samples), {}
    x = passing.enter()
    for layer in range(tensors.model.config.num_hidden_layers):
        x, found = passing.block(layer, x)
        rounded |= {name: INT4.decode(blocks, tensors.declared[name].shape[1]) for name, blocks in found.items()}
    assert rounded.keys() == wanted
    for name in wanted:  # every row is in its place
        misses, sizes = (np.square(v).sum(axis=1) for v in (rounded[name] - values(tensors, name), rounded[name]))
        assert (misses < 0.2 * sizes).all(), name

    exact, quantized = x.reshape(2, SAMPLES, LENGTH, -1)[:, -1]
    with jaxllm.LLM(folder, dtype="float32", **SMALL) as llm:
        np.testing.assert_allclose(exact, llm.forward(samples[-1]), atol=1e-3, rtol=1e-3)
    if not tensors.model.config.mixture:  # whose tokens would choose experts of their own
        saved = load_file(folder / "model.safetensors")
        for name, tensor in tensors.declared.items():
            if name in rounded:
                saved[tensor.saved_name] = np.ascontiguousarray(rounded[name].T if tensor.transposed else rounded[name])
        save_file(saved, folder / "model.safetensors")
        with jaxllm.LLM(folder, dtype="float32", **SMALL) as llm:
            np.testing.assert_allclose(quantized, llm.forward(samples[-1]), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_is_drawn_from_the_int8_model(family, tmp_path, monkeypatch):
    folder, seen, draw = tiny.write_model(tmp_path / "model", FAMILIES[family], tokenizer=False), [], writing._draw
    monkeypatch.setattr(writing, "_draw", lambda logits, uniform: seen.append(logits.copy()) or draw(logits, uniform))
    samples = writing.write_samples(tensors_of(folder), Work(tmp_path / "work", "a"), np.array([[1, 7], [1, 9]]), 20)
    assert samples[:, :2].tolist() == [[1, 7], [1, 9]]
    with jaxllm.LLM(folder, quantize="int8", **SMALL) as llm:
        expected = llm.logits(samples[1])[1:-1]
    assert np.median(abs(np.array(seen[1::2]) - expected)) < 0.02 * expected.std()


def test_draws_follow_the_probabilities():
    drawn = [writing._draw(np.log(np.float32([0.1, 0.6, 0.3])) + 90, u) for u in (np.arange(100) + 0.5) / 100]
    assert np.bincount(drawn).tolist() == [10, 60, 30]


def test_little_memory_gives_the_same_text_in_turns_which_an_interruption_keeps(model, tmp_path, monkeypatch):
    tensors, prompts = tensors_of(model), np.arange(5)[:, None]
    whole = writing.write_samples(tensors, Work(tmp_path / "whole", "a"), prompts, 12)
    monkeypatch.setattr(writing, "host_memory", lambda: 20_000)
    work, turns, write = Work(tmp_path / "turns", "a"), [], writing._Writer.write
    monkeypatch.setattr(writing._Writer, "write", lambda *given: turns.append(len(given[1])) or write(*given))
    work.save("samples", whole[:2])
    np.testing.assert_array_equal(writing.write_samples(tensors, work, prompts, 12), whole)
    assert turns == [2, 1] and os.listdir(work.folder) == ["samples"]


def test_the_copy_is_used_where_it_is_mapped(model, tmp_path, monkeypatch):
    tensors, mapped, load = tensors_of(model), [], Work.load
    monkeypatch.setattr(Work, "load", lambda *given: mapped.extend(found := load(*given)) or found)
    params = writing._Copy(writing.Layers.of(tensors.model), tensors, Work(tmp_path, "a")).params(0, ("layers",))
    held = [
        part.unsafe_buffer_pointer()
        for path in ("down", "gate_up", "out", "qkv")
        for part in params[f"{path}.weight"].parts
    ]
    assert sorted(held) == sorted(array.ctypes.data for array in mapped)


def test_an_interrupted_calibration_goes_on_at_its_layer(model, text, on_text, tmp_path, monkeypatch):
    interrupt(monkeypatch, model, tmp_path / "out", text)
    with pytest.raises(InvalidArgument, match="unfinished conversion"):
        open_source(tmp_path / "out")
    layers, block = [], Sweep.block
    monkeypatch.setattr(Sweep, "block", lambda self, layer, x: layers.append(layer) or block(self, layer, x))
    monkeypatch.setattr(sweep, "host_memory", lambda: 0)  # so that the products go to files
    assert stored(calibrated(model, tmp_path / "out", text)) == stored(on_text)
    assert layers == [1, 2] and not list(tmp_path.glob("out/.*"))


@pytest.mark.parametrize("other", ["model", pytest.param("text", marks=pytest.mark.slow)])
def test_the_leftovers_of_another_calibration_are_not_used(model, text, on_text, tmp_path, monkeypatch, other):
    copy = shutil.copytree(model, tmp_path / "copy")
    (tmp_path / "text").write_text(TEXT[::-1] if other == "text" else TEXT, "utf-8")
    if other == "model":
        saved = load_file(copy / "model.safetensors")
        saved["model.layers.0.mlp.up_proj.weight"][77, 3] += 1
        save_file(saved, copy / "model.safetensors")
    interrupt(monkeypatch, copy, tmp_path / "out", tmp_path / "text")
    assert stored(calibrated(model, tmp_path / "out", text)) == stored(on_text)


def test_a_plain_conversion_clears_the_leftovers(model, text, tmp_path, monkeypatch):
    interrupt(monkeypatch, model, tmp_path / "out", text, "inputs")
    convert(open_source(model), tmp_path / "out", "int4")
    assert not list(tmp_path.glob("out/.*")) and "calibrated" not in (tmp_path / "out/jaxllm.json").read_text()


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_bytes(model, tmp_path):
    script = f"""
import os, pathlib, sys
from jaxllm.calibration import calibrate
from jaxllm.cli.main import main

calibrate.SAMPLES, calibrate.LENGTH, replace = {SAMPLES}, {LENGTH}, pathlib.Path.replace
pathlib.Path.replace = lambda path, to: os.kill(os.getpid(), 9) if sys.argv[1] in to.name else replace(path, to)
main(sys.argv[2:])
"""
    environment = os.environ | {"PYTHONPATH": str(Path(jaxllm.__file__).parents[1])}
    arguments = "convert", model, tmp_path / "out", "--quantize", "int4", "--calibrate"
    for entry in ("layers.1.self_attn.o_proj", "samples", "layers.2.mlp.down_proj", "jaxllm.json", "never"):
        command = [sys.executable, "-c", script, entry, *arguments]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert ended.returncode == (0 if entry == "never" else -signal.SIGKILL), ended.stderr
    assert "3 of 3 layers are done" in ended.stderr and not list(tmp_path.glob("out/.*"))
    assert stored(tmp_path / "out") == stored(calibrated(model, tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixed", "mxfp4"])
def test_matrices_that_are_quantized_already_stay_as_they_are(kind, tmp_path):
    model = write_mixed(tmp_path, tiny.LLAMA)[0] if kind == "mixed" else in_mxfp4(tmp_path)[0]
    before, after = tensors_of(model), tensors_of(calibrated(model, tmp_path / "out"))
    matrices = [name for name, tensor in before.declared.items() if tensor.role]
    assert {before.format(name).quantized for name in matrices} == {True, False}
    for name in matrices:
        if (format := before.format(name)).quantized:
            assert after.format(name) == format
            np.testing.assert_array_equal(values(after, name, format), values(before, name, format))
        else:
            assert after.format(name) == (INT4 if "layers" in name else INT8)
            assert np.square(values(after, name) - values(before, name)).mean() < 0.1 * values(before, name).var()


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["llama", "gpt2", "mixtral"])
def test_a_float_gguf_file_gives_what_its_values_do_from_a_checkpoint(sample, tmp_path):
    convert(open_source(file := GGUF / f"{sample}.gguf"), tmp_path / "floats")
    assert stored(calibrated(file, tmp_path / "one")) == stored(calibrated(tmp_path / "floats", tmp_path / "other"))


@pytest.mark.slow
def test_experts_that_no_token_chose_are_still_rounded_well(tmp_path):
    folder = tiny.write_model(tmp_path, CONFIGS["mixtral"], tokenizer=False, num_local_experts=16)
    tensors = tensors_of(folder)
    wanted = {name for name in tensors.declared if name.startswith("layers.0.mlp.experts")}
    passing = Sweep(tensors, wanted, np.array([[5, 6]]))
    found = passing.block(0, passing.enter())[1]
    assert len(found) == 2
    for name, blocks in found.items():
        exact = values(tensors, name)
        ours, plain = (INT4.decode(each, exact.shape[1]) - exact for each in (blocks, INT4.encode(exact)))
        assert np.square(ours).sum() < 1.5 * np.square(plain).sum()


@pytest.mark.parametrize(
    "data",
    [TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r"))],
    ids=["bom", "utf-16", "crlf", "cr"],
)
def test_a_text_gives_the_same_samples_however_it_was_saved(model, text, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    source = open_source(model)
    np.testing.assert_array_equal(Calibration(source, tmp_path / "text").samples, Calibration(source, text).samples)


def test_samples_come_from_all_of_a_long_text_and_start_as_the_tokenizer_does(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|im_start|>"}')
    (tmp_path / "text").write_text("Hello world. " * 10_000 + "quick brown fox " * 10_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxllm.calibration.text.PIECE", 500)
        samples = Calibration(open_source(folder), tmp_path / "text").samples
    assert samples.shape == (SAMPLES, LENGTH) and (samples[:, 0] == 1).all()
    assert "Hello" in backend.decode(samples[0]) and "fox" in backend.decode(samples[-1])
    assert (Calibration(open_source(folder)).samples[:, 0] == 1).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read .*mine.txt: No such file"),
        (b"", "mine.txt is empty"),
        (b" \r\n\n", "mine.txt is empty"),
        (b"The lazy dog.", r"mine.txt is too short: it has \d+ tokens, and calibration needs 2,048"),
        (bytes(range(256)) * 99, "mine.txt is not UTF-8 text"),
        (TEXT.encode("cp1252"), "mine.txt is not UTF-8 text"),
        (b"a\0b\0" * 9999, "mine.txt has NUL bytes, so it is binary, or UTF-16"),
    ],
    ids=["missing", "empty", "blank", "short", "binary", "cp1252", "unmarked"],
)
def test_a_bad_text_is_refused_before_anything_is_written(model, tmp_path, capsys, data, message):
    if data is not None:
        (tmp_path / "mine.txt").write_bytes(data)
    status, said = run(capsys, model, tmp_path / "out", "--quantize=int4", "--calibration-text", tmp_path / "mine.txt")
    assert status == 2 and re.search(message, said) and not (tmp_path / "out").exists()


def test_what_cannot_be_calibrated_is_refused(model, text, on_text, tmp_path, capsys):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    keys = rewriting.stored("blk.0.attn_k.weight")
    no_floats = {f"blk.{layer}.attn_v.weight": (keys.data, keys.tensor_type) for layer in range(2)}
    quantized = rewriting.rewrite(tmp_path / "quantized.gguf", tensors=no_floats)
    for source, flags, message in [
        (model, ["--calibrate"], "--calibrate needs --quantize int4"),
        (model, ["--calibration-text", text, "--quantize=int8"], "--calibration-text needs --quantize int4"),
        (on_text, ["--calibrate", "--quantize=int4"], "is already quantized"),
        (quantized, ["--calibrate", "--quantize=int4"], "is already quantized"),
        (GGUF.parents[1] / "packed/awq", ["--calibrate", "--quantize=int4"], "is already quantized"),
        (bare, ["--calibration-text", text, "--quantize=int4"], "has no tokenizer"),
    ]:
        status, said = run(capsys, source, tmp_path / "out", *flags)
        assert status == 2 and message in said and not (tmp_path / "out").exists()
