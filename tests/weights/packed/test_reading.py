"""Files that GPTQ, AWQ, compressed-tensors and FP8 quantizers wrote, against the values that those tools give them."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import INT4_OFFSET, INT4_SYMMETRIC, INT8
from jaxllm.models.hf_config import read_config
from jaxllm.weights.locate import open_source
from jaxllm.weights.packed import matrix
from jaxllm.weights.source import EVERY_LAYER, Slice
from jaxllm.weights.tensors import SavedTensors
from tests.weights.file_server import COMMIT, REPO
from tests.weights.packed.samples import FOLDER, copy, digest, expected, in_early_form, load, rewritten, save

WIDENED = "widened"
# What most of a sample's matrices are held in, and then the others.
HELD = {
    "gptq-4": (INT4_SYMMETRIC, {}),
    "gptq-reordered": (WIDENED, {}),
    "gptq-3": (INT4_OFFSET, {}),
    "gptq-2": (INT4_SYMMETRIC, {}),
    "gptq-8": (INT8, {}),
    "gptq-dynamic": (INT4_OFFSET, {"down_proj": WIDENED, "k_proj": WIDENED, "lm_head": INT8}),
    "gptq-v2": (INT4_OFFSET, {}),
    "awq": (INT4_OFFSET, {}),
    "awq-neox": (INT4_OFFSET, {"dense_4h_to_h": WIDENED}),
    "awq-bloom": (INT4_OFFSET, {"dense_4h_to_h": WIDENED}),
    "fp8-blocks": (WIDENED, {}),
    "fp8-powers": (WIDENED, {}),
    "ct-4": (INT4_SYMMETRIC, {}),
    "ct-packed": (INT4_OFFSET, {"q_proj": INT8, "k_proj": INT4_SYMMETRIC, "v_proj": WIDENED, "o_proj": INT8}),
    "ct-int": (WIDENED, dict.fromkeys(["q_proj", "k_proj", "v_proj"], INT8)),
    "ct-fp8": (WIDENED, {}),
    "ct-fp8-blocks": (WIDENED, {}),
    "ct-reordered": (WIDENED, {}),
}
LAYER = "model.layers.0.mlp.down_proj"
DOWN = LAYER + ".weight"


def whole(source, name):
    return Slice(name, range(source.info(name).shape[0]))


def assert_is(source, sample):
    digests = expected(sample)["digests"]
    assert {name: digest(source.decode(whole(source, name))) for name in source.quantized()} == digests
    SavedTensors(read_config(source.file), source)  # nothing is missing or left over


@pytest.mark.parametrize("sample", HELD)
def test_values_are_the_tools_own_and_codes_are_kept(sample):
    source, (usual, others) = open_source(FOLDER / sample), HELD[sample]
    assert_is(source, sample)
    for name, format in source.quantized().items():
        info, values = source.info(name), source.decode(whole(source, name))
        assert info.imported and info.format == format and info.shape == values.shape
        assert (WIDENED if info.widened else format) == others.get(name.split(".")[-2], usual)
        held = format.decode(source.read(whole(source, name)))
        assert not held[:, values.shape[1] :].any()
        error = abs(held[:, : values.shape[1]] - values).max()
        assert error <= (abs(values).max() / 240 if info.widened else 0)  # about half of int8's step


@pytest.mark.parametrize("sample", HELD)
def test_a_slice_is_that_part_of_the_whole(sample, monkeypatch):
    source = open_source(FOLDER / sample)
    names = list(source.quantized())[:8]
    wholes = [(source.decode(whole(source, name)), source.read(whole(source, name))) for name in names]
    monkeypatch.setattr(matrix, "CHUNK", 300)

    def check(name, values, blocks):
        height, width = values.shape
        for rows in (range(3, 13), range(height - 9, height), range(5, 5)):
            own = slice(rows.start, rows.stop)
            for columns in (range(11, 29), range(width - 27, width), range(4, 4)):
                assert np.array_equal(source.decode(Slice(name, rows, columns)), values[own][:, columns])
            for columns in (range(0, 7), range(32, width), range(32, 32)):
                groups = source.info(name).format.slice(columns)
                assert np.array_equal(source.read(Slice(name, rows, columns)), blocks[own][:, groups])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, names, *zip(*wholes, strict=True)))


@pytest.mark.parametrize("sample", ["gptq-4", "gptq-reordered", "awq", "fp8-blocks", "ct-4"])
def test_a_config_alone_tells_the_format(sample, tmp_path):
    (copy(sample, tmp_path) / "model.safetensors").unlink()
    usual = HELD[sample][0]
    assert open_source(tmp_path / sample).quantized() == {EVERY_LAYER: INT8 if usual == WIDENED else usual}


AWQ_FILE = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}


@pytest.mark.parametrize(
    ("sample", "file", "weights", "settings"),
    [
        ("gptq-4", "quantize_config.json", "gptq_model-4bit-64g.safetensors", None),
        ("awq", "quant_config.json", "model.safetensors", AWQ_FILE),
    ],
)
def test_early_models_from_a_folder_and_the_hub(server, tmp_path, sample, file, weights, settings):
    folder = server.folders[COMMIT] = in_early_form(sample, tmp_path, file, weights, settings)
    assert_is(open_source(folder), sample)
    assert_is(open_source(REPO), sample)


def test_the_settings_choose_among_files_of_weights(tmp_path):
    folder = in_early_form("gptq-4", tmp_path, "quantize_config.json", "one.safetensors")
    (folder / "other.safetensors").touch()
    with pytest.raises(InvalidArgument, match=r"several.*one\.safetensors, other\.safetensors.*model_file_base_name"):
        open_source(folder).names()
    settings = json.loads((folder / "quantize_config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(settings | {"model_file_base_name": "one"}))
    assert_is(open_source(folder), "gptq-4")


@pytest.mark.slow
def test_a_pytorch_file(tmp_path):
    torch, loader = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    folder = in_early_form("gptq-4", tmp_path, "quantize_config.json", "weights")
    torch.save(loader.load_file(folder / "weights"), folder / "gptq_model-4bit-64g.bin")
    assert_is(open_source(folder), "gptq-4")


@pytest.mark.parametrize("method", ["fp8", "fbgemm_fp8"])
def test_fp8_with_a_scale_for_each_row_or_matrix(tmp_path, method):
    """AutoFP8 and FBGEMM lay these out as compressed-tensors does, but the first may save a scale with no axis."""

    def change(tensors):
        tensors[LAYER + ".weight_scale"] = tensors[LAYER + ".weight_scale"].reshape(())
        for name in (
            LAYER + ".input_scale_ub",
            "model.layers.0.self_attn.k_scale",
            "model.layers.0.self_attn.kv_scale",
        ):
            tensors[name] = np.ones((), np.float32)

    assert_is(open_source(rewritten("ct-fp8", tmp_path, change, quant_method=method)), "ct-fp8")


def test_a_multimodal_models_text(tmp_path):
    tensors = {f"language_model.{name}": values for name, values in load(FOLDER / "gptq-4").items()}
    for layer in range(2):
        for norm in ("pre_feedforward_layernorm", "post_feedforward_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            tensors[f"language_model.model.layers.{layer}.{norm}.weight"] = np.ones(64, np.float16)
    tensors["vision_tower.fc1.qweight"] = np.ones((4, 4), np.int32)
    save(tensors, tmp_path / "model.safetensors")
    text = json.loads((FOLDER / "gptq-4" / "config.json").read_text()) | {"model_type": "gemma3_text"}
    config = {"model_type": "gemma3", "quantization_config": text.pop("quantization_config"), "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = open_source(tmp_path)
    values = SavedTensors(read_config(source.file), source).source.decode(whole(source, f"language_model.{DOWN}"))
    assert digest(values) == expected("gptq-4")["digests"][DOWN]


def test_a_host_needs_only_the_files_of_its_own_layers(tmp_path):
    folder, tensors = copy("gptq-4", tmp_path), load(FOLDER / "gptq-4")
    files = {name: f"{int('layers.1.' in name)}{int('qweight' in name)}.safetensors" for name in tensors}
    for file in ("00.safetensors", "01.safetensors"):
        save({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    source, other = open_source(folder), DOWN.replace(".0.", ".1.")
    SavedTensors(read_config(source.file), source)
    assert source.quantized() == dict.fromkeys(expected("gptq-4")["digests"], INT4_SYMMETRIC)
    assert source.at_hand(DOWN) and not source.at_hand(other)
    assert digest(source.decode(whole(source, DOWN))) == expected("gptq-4")["digests"][DOWN]
    with pytest.raises(InvalidArgument, match=r"1.\.safetensors is missing"):
        source.info(other)


@pytest.mark.parametrize(
    ("sample", "part", "size"),
    [
        # Codes, then scales and zero points, then each column's group and the empty bias.
        ("gptq-4", Slice(DOWN, range(64), range(64, 96)), 64 * 16 + 64 * 2.5 + 32 * 4 + 64 * 2),
        ("awq", Slice(DOWN, range(64), range(32, 64)), 64 * 16 + 64 * 2.5),
        ("ct-reordered", Slice(DOWN, range(16, 32)), 16 * 48 + 16 * 3 * 2.5 + 96 * 4),
        ("fp8-blocks", Slice(DOWN, range(32, 40)), 8 * 96 + 6 * 4),
    ],
)
def test_only_a_slices_bytes_are_downloaded(server, sample, part, size):
    server.folders[COMMIT] = FOLDER / sample
    source = open_source(REPO)
    source.info(DOWN)
    server.sent.clear()
    source.fetch([part])
    assert server.bytes_sent(".safetensors") == size
    assert np.array_equal(source.read(part), open_source(FOLDER / sample).read(part))
    assert server.bytes_sent(".safetensors") == size


def put(part, value):
    def change(tensors):
        tensors[f"{LAYER}.{part}"].flat[-1] = value

    return change


def cut(part, how):
    return lambda tensors: tensors.update({f"{LAYER}.{part}": how(tensors[f"{LAYER}.{part}"])})


def drop(part):
    return lambda tensors: tensors.pop(f"{LAYER}.{part}")


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("gptq-4", drop("scales"), r"lacks .*down_proj\.scales"),
        ("gptq-4", drop("qweight"), r"lacks .*down_proj\.qweight"),
        ("gptq-4", cut("qweight", lambda x: x[1:]), r"qweight has the shape \[11, 64\], not \[12, 64\]"),
        ("gptq-4", cut("qzeros", lambda x: x.view(np.float32)), "qzeros is float32, not int32"),
        ("gptq-4", cut("g_idx", lambda x: x[1:]), r"g_idx has the shape \[95\], not \[96\]"),
        ("gptq-4", put("scales", np.inf), "scales has a scale that is not finite"),
        ("gptq-4", put("bias", 1), "bias is not zero"),
        ("gptq-4", lambda tensors: tensors.update({DOWN: np.ones((64, 96), "f2")}), "both as floats and quantized"),
        ("gptq-reordered", put("g_idx", 3), "the group 3, outside 0 to 2"),
        ("gptq-reordered", put("g_idx", -1), "the group -1, outside"),
        ("gptq-reordered", drop("g_idx"), r"lacks .*g_idx"),
        ("awq", cut("scales", np.transpose), r"scales has the shape \[64, 3\], not \[3, 64\]"),
        ("fp8-blocks", drop("weight_scale_inv"), "float8_e4m3fn, with no weight_scale"),
        ("fp8-blocks", put("weight", np.nan), "a weight that is not finite"),
        ("fp8-blocks", put("weight_scale_inv", np.nan), "a scale that is not finite"),
        ("fp8-blocks", cut("weight", lambda x: x.astype("f2")), "weight is float16, not float8_e4m3fn"),
        ("ct-4", lambda tensors: tensors.update({f"{LAYER}_scale_inv": np.ones(1, "f2")}), "experts in one tensor"),
        ("ct-packed", drop("weight_zero_point"), r"lacks .*weight_zero_point"),
        ("ct-packed", drop("weight_packed"), r"lacks .*weight_packed"),
        ("ct-packed", drop("weight_scale"), r"lacks .*weight_scale"),
    ],
)
def test_damage_is_named(tmp_path, sample, change, message):
    source = open_source(rewritten(sample, tmp_path, change))
    for read in (source.read, source.decode):
        with pytest.raises(InvalidArgument, match=rf"model\.safetensors.*{message}"):
            read(whole(source, DOWN))


def test_truncation_is_named(tmp_path):
    path = copy("awq", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidArgument, match=r"model\.safetensors is truncated"):
        open_source(path.parent).quantized()


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        ("gptq-4", {"bits": 8}, r"qweight has the shape \[12, 64\], not \[24, 64\]"),
        ("gptq-4", {"group_size": 32}, r"scales has the shape \[2, 64\], not \[3, 64\]"),
        ("gptq-4", {"checkpoint_format": "gptq_v2"}, "the zero point 7, not 8"),
        ("gptq-4", {"quant_method": "awq"}, "qweight has the shape"),
        ("gptq-reordered", {"desc_act": False}, "g_idx reorders the columns"),
        ("gptq-reordered", {"sym": True}, "qzeros has the zero point"),
        ("fp8-blocks", {"weight_block_size": [128, 128]}, r"weight_scale_inv has the shape \[2, 6\], not \[1, 1\]"),
    ],
)
def test_a_config_that_disagrees_is_named(tmp_path, sample, settings, message):
    source = open_source(copy(sample, tmp_path, **settings))
    with pytest.raises(InvalidArgument, match=rf"model\.safetensors: .*{message}.*config\.json"):
        source.read(whole(source, DOWN))


def weights(format="pack-quantized", **settings):
    return {"format": format, "config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        *[("gptq-4", {"quant_method": name}, name.upper()) for name in ("bitsandbytes", "exl2", "hqq", "modelopt")],
        ("gptq-4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-4", {"format": "bitblas"}, "bitblas"),
        ("gptq-4", {"pack_dtype": "int16"}, "int16"),
        ("gptq-4", {"bits": 5}, "GPTQ with 5 bits"),
        ("gptq-4", {"bits": None}, "bits must be a whole number"),
        ("gptq-4", {"group_size": 0}, "group_size must be"),
        ("gptq-4", {"meta": {"rotation": "hadamard"}}, "rotation"),
        ("gptq-4", {"dynamic": {"+:(": {}}}, "not a regular expression"),
        ("awq", {"version": "GEMV"}, "version 'gemv'"),
        ("awq", {"bits": 3}, "AWQ with 3 bits"),
        ("fp8-blocks", {"weight_block_size": [128]}, "weight_block_size must be"),
        ("ct-4", weights("nvfp4-pack-quantized", num_bits=4, type="float"), "nvfp4"),
        ("ct-4", weights("marlin-24"), "marlin-24"),
        ("ct-4", weights(num_bits=4, type="float"), "FP4"),
        ("ct-4", weights(strategy="tensor_group"), "tensor_group"),
        ("ct-4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-4", {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_schemes_are_refused_from_the_config(tmp_path, sample, settings, message):
    (copy(sample, tmp_path, **settings) / "model.safetensors").unlink()
    with pytest.raises(InvalidArgument, match=rf"config\.json.*{message}"):
        read_config(open_source(tmp_path / sample).file)
