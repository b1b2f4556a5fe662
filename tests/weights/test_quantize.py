import ml_dtypes
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import BLOCK_BYTES, Quantized, matrix_bytes
from jaxllm.kernels.native import library
from jaxllm.weights.quantize import dequantize, quantize

formats = pytest.mark.parametrize("format", BLOCK_BYTES)


def weights(rows, columns):
    return np.random.default_rng(0).standard_t(6, size=(rows, columns)).astype(np.float32) / 50


def test_the_block_layouts_are_frozen():
    int8 = np.uint8([0x00, 0x38, 1, 0xFE, *[0] * 29, 127])  # scale 0.5
    assert dequantize(Quantized("int8", int8[None, None], 32)).tolist() == [[0.5, -1, *[0] * 29, 63.5]]
    int4 = np.uint8([0x02, 0xC0, 0xF0, *[0x77] * 15])  # scale -2 * (1 + 2 / 1024), zero point 7
    scale = -2.00390625
    assert dequantize(Quantized("int4", int4[None, None], 18)).tolist() == [[-7 * scale, *[0] * 15, 8 * scale, 0]]


@pytest.mark.parametrize(("format", "top", "gain"), [("int8", 127, 0.9), ("int4", 8, 0.7)])
def test_beats_plain_rounding(format, top, gain):
    weight = weights(300, 1024)
    groups = weight.reshape(-1, 32)
    scale = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1) / -top
    plain = np.rint(groups / scale).clip(-top, top - (format == "int4")) * scale
    assert np.mean((dequantize(quantize(weight, format)) - weight) ** 2) < gain * np.mean((plain - groups) ** 2)


@formats
def test_slicing_commutes(format):
    weight = weights(3000, 114).astype(ml_dtypes.bfloat16)
    whole = quantize(weight, format)
    assert whole.blocks.nbytes == matrix_bytes(format, 3000, 114)
    np.testing.assert_array_equal(quantize(weight[2001:, 64:], format).blocks, whole.blocks[2001:, 2:])


@formats
def test_odd_groups(format):
    ramp = np.linspace(0.5, 1, 32)
    weight = np.float32([0 * ramp, ramp, -ramp, np.ones(32), ramp * 6e4, ramp * 1e-3, np.eye(32)[3]])
    error = abs(dequantize(quantize(weight, format)) - weight).max(axis=1)
    assert (error <= abs(weight).max(axis=1) / (200 if format == "int8" else 12)).all()
    assert not dequantize(Quantized(format, np.zeros((2, 1, BLOCK_BYTES[format]), np.uint8), 5)).any()
    assert dequantize(quantize(np.zeros((0, 40)), format)).shape == (0, 40)


@formats
def test_every_machine_gives_the_same_bytes(format, monkeypatch):
    weight = weights(203, 200) * np.float32(10 ** np.linspace(-9, 4, 203))[:, None]
    weight[5] = 0
    results = []
    for path in library.runnable_paths():
        monkeypatch.setenv(library.PATH_VARIABLE, path)
        results.append(quantize(weight, format).blocks)

    def missing():
        raise library.NotBuilt

    monkeypatch.setattr(library, "load", missing)
    for blocks in results:
        np.testing.assert_array_equal(blocks, quantize(weight, format).blocks)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9])
def test_refuses_weights_that_no_scale_holds(value):
    with pytest.raises(InvalidArgument, match="cannot quantize"):
        quantize(np.float32([[1, value]]), "int8")


def test_refuses_an_unknown_format():
    with pytest.raises(InvalidArgument, match="int8, int4; got 'int3'"):
        quantize(weights(1, 1), "int3")
