"""A file in which llama.cpp's quantizer has mixed the types, whole and damaged."""

import random
import struct

import gguf
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import INT4_OFFSET, INT4_SYMMETRIC, INT8
from jaxllm.models.hf_config import read_config
from jaxllm.weights.gguf import source as source_module
from jaxllm.weights.gguf.header import read_header
from jaxllm.weights.locate import open_folder, open_source
from jaxllm.weights.source import Slice
from tests.weights.gguf.originals import MIXED, SAMPLES
from tests.weights.gguf.rewriting import read, rewrite, stored

Type = gguf.GGMLQuantizationType
NAMES = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_output": "self_attn.o_proj"}
NAMES |= {f"ffn_{kind}": f"mlp.{kind}_proj" for kind in ("gate", "up", "down")}
# The format, whether it is a wider one, and the error as a share of a tensor's largest weight.
HELD = {"Q8_0": (INT8, False, 0), "Q4_0": (INT4_SYMMETRIC, False, 0), "Q5_0": (INT8, True, 0)}
HELD |= dict.fromkeys(("Q4_1", "Q4_K"), (INT4_OFFSET, False, 2**-10))
HELD |= dict.fromkeys(("Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS"), (INT8, True, 1 / 240))


def our_name(name):
    if name == "token_embd.weight":
        return "model.embed_tokens.weight"
    _, layer, kind, _ = name.split(".")
    return f"model.layers.{layer}.{NAMES[kind]}.weight"


def read_everything(model):
    source = open_source(model)
    read_config(source.file)
    return {name: source.read(Slice(name, range(source.info(name).shape[0]))) for name in source.names()}


def test_the_header_is_what_the_gguf_package_reads():
    header, reader = read_header(open_folder(SAMPLES), MIXED.name), read(MIXED)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    assert [(e.name, list(e.shape[::-1]), e.type, e.offset) for e in header.entries.values()] == [
        (t.name, t.shape.tolist(), t.tensor_type, t.data_offset) for t in reader.tensors
    ]


@pytest.mark.parametrize("type", HELD)
def test_a_type_keeps_its_values(type, monkeypatch):
    monkeypatch.setattr(source_module, "BAND_VALUES", 5000)
    source, (format, widened, error) = open_source(MIXED), HELD[type]
    tensors = [tensor for tensor in read(MIXED).tensors if tensor.tensor_type.name == type]
    assert tensors
    for tensor in tensors:
        name, expected = our_name(tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type)
        if "attn_q" in tensor.name or "attn_k" in tensor.name:
            expected = expected.reshape(-1, 16, 2, 256).swapaxes(1, 2).reshape(-1, 256)
        info, (rows, width) = source.info(name), expected.shape
        assert (info.shape, info.format, info.imported, info.widened) == (expected.shape, format, type, widened)
        assert source.quantized()[name] == format
        whole = source.read(Slice(name, range(rows)))
        np.testing.assert_allclose(format.decode(whole), expected, atol=error * abs(expected).max(), rtol=0)
        np.testing.assert_array_equal(source.decode(Slice(name, range(rows))), expected)
        part = Slice(name, range(5, 43), range(96, width - 64))
        np.testing.assert_array_equal(source.read(part), whole[5:43, 3:-2])
        np.testing.assert_array_equal(source.decode(part), expected[5:43, 96:-64])


@pytest.mark.parametrize("type", [Type.TQ2_0, Type.IQ2_XXS, Type.IQ4_NL, Type.NVFP4])
def test_other_types_that_the_gguf_package_decodes(tmp_path, type):
    data = np.random.default_rng(0).integers(48, size=gguf.quant_shape_to_byte_shape((256, 512), type), dtype=np.uint8)
    source = open_source(rewrite(tmp_path / "other.gguf", tensors={"blk.0.ffn_down.weight": (data, type)}))
    part = Slice("model.layers.0.mlp.down_proj.weight", range(256), range(32, 288))
    expected = gguf.dequantize(data, type)[:, 32:288]
    np.testing.assert_array_equal(source.decode(part), expected)
    np.testing.assert_allclose(INT8.decode(source.read(part)), expected, atol=abs(expected).max() / 240, rtol=0)


def test_a_split_model_is_found_from_any_part_or_its_folder(tmp_path):
    rewrite(tmp_path / "model" / "tiny.gguf", split_max_tensors=8, small_first_shard=True)
    parts, expected = sorted((tmp_path / "model").iterdir()), read_everything(MIXED)
    assert len(parts) == 4
    for model in parts[0], parts[2], parts[0].parent:
        np.testing.assert_equal(read_everything(model), expected)
    with pytest.raises(InvalidArgument, match=r"alone\.gguf has split\.no 0 and split\.count 4, which its name"):
        read_everything(parts[0].rename(tmp_path / "alone.gguf"))
    with pytest.raises(InvalidArgument, match=r"tiny-00001-of-00004\.gguf is missing"):
        read_everything(parts[1])
    (tmp_path / "alone.gguf").rename(parts[0])
    parts[3].write_bytes(parts[3].read_bytes()[:-40])
    with pytest.raises(InvalidArgument, match=r"tiny-00004-of-00004\.gguf is truncated"):
        read_everything(parts[1])
    parts[2].unlink()
    with pytest.raises(InvalidArgument, match=r"tiny-00003-of-00004\.gguf is missing"):
        read_everything(parts[1])


def put(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def after(data, text):
    return data.index(text.encode()) + len(text)


def at_tensor(name, skip=0):
    return lambda data: put(data, stored(name).data_offset + skip, np.float16("nan").tobytes())


HUGE = struct.pack("<Q", 1 << 40)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"is truncated: it has \d+ of \d+ bytes"),
        (lambda data: data[:3000], "is truncated: it has 3000 bytes, less than its header"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: put(data, 4, b"\1"), "has GGUF version 1"),
        (lambda data: put(data, 4, b"\0\0\0\3"), "is for big-endian machines"),
        (lambda data: put(data, 8, HUGE), "damaged GGUF header .it counts 1099511627776 tensors"),
        (lambda data: put(data, 16, HUGE), "damaged GGUF header .it counts 1099511627776 keys"),
        (lambda data: put(data, 24, HUGE), "damaged GGUF header .a value at byte 32"),
        (lambda data: put(data, after(data, "ggml.tokens") + 8, HUGE), "counts 1099511627776 values"),
        (lambda data: put(data, after(data, "ggml.tokens"), b"\x63"), "damaged GGUF header"),
        (lambda data: put(data, after(data, "token_embd.weight"), b"\x09"), "a tensor has 9 axes"),
        (lambda data: put(data, after(data, "token_embd.weight") + 4, b"\1"), r"is Q6_K \[331, 257\]"),
        (lambda data: put(data, after(data, "token_embd.weight") + 12, HUGE), "damaged GGUF header"),
        (lambda data: put(data, after(data, "token_embd.weight") + 20, b"\xc8"), "embd.weight in the type number 200"),
        (lambda data: put(data, after(data, "0.attn_v.weight") + 20, b"\x19"), "attn_v.weight in the type I16"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "a name comes twice"),
        (at_tensor("blk.0.attn_q.weight"), "is damaged in blk.0.attn_q.weight .a scale is not finite"),
        (at_tensor("blk.0.attn_k.weight"), "is damaged in blk.0.attn_k.weight"),
        (at_tensor("blk.0.attn_output.weight", 2), "is damaged in blk.0.attn_output.weight"),
        (at_tensor("blk.0.ffn_down.weight"), "is damaged in blk.0.ffn_down.weight"),
        (at_tensor("blk.1.attn_q.weight"), "is damaged in blk.1.attn_q.weight"),
        (at_tensor("blk.1.attn_output.weight"), "is damaged in blk.1.attn_output.weight"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(MIXED.read_bytes()))
    with pytest.raises(InvalidArgument, match=rf"bad\.gguf.*{message}"):
        read_everything(tmp_path / "bad.gguf")


@pytest.mark.parametrize("tries", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_changed_byte_of_a_header_raises_only_our_error(tmp_path, tries):
    rng, samples = random.Random(tries), sorted(SAMPLES.glob("*.gguf"))
    for _ in range(tries):
        sample = rng.choice(samples)
        byte = rng.choice([0, 1, 2, 8, 9, 127, 255, rng.randrange(256)])
        (tmp_path / "bad.gguf").write_bytes(put(sample.read_bytes(), rng.randrange(1800), bytes([byte])))
        try:
            read_everything(tmp_path / "bad.gguf")
        except InvalidArgument as error:
            assert "bad.gguf" in str(error)


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    source = open_source(file := rewrite(tmp_path / "bad.gguf"))
    file.write_bytes(file.read_bytes()[:20_000])
    with pytest.raises(InvalidArgument, match=r"bad\.gguf was truncated while being read"):
        source.read(Slice("model.layers.1.mlp.up_proj.weight", range(4)))


def test_a_host_with_no_room_in_its_home(tmp_path):
    (tmp_path / "cache").touch()
    assert read_config(open_source(MIXED).file).eos_token_ids
