import ml_dtypes
import numpy as np
import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.kernels.formats import FLOAT32, FORMATS, INT4, INT4_OFFSET, INT4_SYMMETRIC, INT8, QUANTIZED
from jaxllm.kernels.native import library
from jaxllm.weights.levels import Levels

formats = pytest.mark.parametrize("format", QUANTIZED, ids=str)


def weights(rows, columns):
    return np.random.default_rng(0).standard_t(6, size=(rows, columns)).astype(np.float32) / 50


def test_the_block_layouts_are_frozen():
    int8 = np.uint8([0x00, 0x38, 1, 0xFE, *[0] * 29, 127])  # scale 0.5
    assert INT8.decode(int8[None, None]).tolist() == [[0.5, -1, *[0] * 29, 63.5]]
    int4 = np.uint8([0x02, 0xC0, 0xF0, *[0x77] * 15])  # scale -2 * (1 + 2 / 1024), zero point 7
    scale = -2.00390625
    assert INT4.decode(int4[None, None], 18).tolist() == [[-7 * scale, *[0] * 15, 8 * scale, 0]]
    symmetric = np.uint8([0x00, 0x38, 0xF0, *[0x88] * 15])
    assert INT4_SYMMETRIC.decode(symmetric[None, None], 18).tolist() == [[-4, *[0] * 15, 3.5, 0]]
    offset = np.uint8([0x00, 0x38, 0x00, 0x41, 0xF0, *[0x33] * 15])  # zero point 2.5
    assert INT4_OFFSET.decode(offset[None, None], 18).tolist() == [[-1.25, *[0.25] * 15, 6.25, 0.25]]


@pytest.mark.parametrize("scale", [0, 1e-9, 2e-6, 0.01, -0.3])
def test_a_group_keeps_its_values_however_small_its_scale_is_beside_its_offset(scale):
    codes = np.arange(32, dtype=np.uint8).reshape(1, 1, 32) % 16
    levels = Levels(codes, np.float32([[scale]]), np.float32([[0.7]]))
    np.testing.assert_allclose(INT4_OFFSET.decode(levels.blocks(INT4_OFFSET)), levels.values(), rtol=1e-3)


@pytest.mark.parametrize(("format", "top", "gain"), [(INT8, 127, 0.9), (INT4, 8, 0.7)])
def test_beats_plain_rounding(format, top, gain):
    weight = weights(300, 1024)
    groups = weight.reshape(-1, 32)
    scale = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1) / -top
    plain = np.rint(groups / scale).clip(-top, top - (format == INT4)) * scale
    assert np.mean((format.decode(format.encode(weight)) - weight) ** 2) < gain * np.mean((plain - groups) ** 2)


@formats
def test_slicing_commutes(format):
    weight = weights(3000, 114).astype(ml_dtypes.bfloat16)
    whole = format.encode(weight)
    assert whole.nbytes == format.nbytes(3000, 114)
    np.testing.assert_array_equal(format.encode(weight[2001:, 64:]), whole[2001:, 2:])


@formats
def test_odd_groups(format):
    ramp = np.linspace(0.5, 1, 32)
    weight = np.float32([0 * ramp, ramp, -ramp, np.ones(32), ramp * 6e4, ramp * 1e-3, np.eye(32)[3]])
    error = abs(format.decode(format.encode(weight)) - weight).max(axis=1)
    assert (error <= abs(weight).max(axis=1) / (200 if format == INT8 else 12)).all()
    assert not format.decode(np.zeros(format.shape(2, 5), np.uint8)).any()
    assert format.decode(format.encode(np.zeros((0, 40))), 40).shape == (0, 40)


@formats
def test_every_machine_gives_the_same_bytes(format, monkeypatch):
    weight = weights(203, 200) * np.float32(10 ** np.linspace(-9, 4, 203))[:, None]
    weight[5] = 0
    results = []
    for path in library.runnable_paths():
        monkeypatch.setenv(library.PATH_VARIABLE, path)
        results.append(format.encode(weight))

    def missing():
        raise library.NotBuilt

    monkeypatch.setattr(library, "load", missing)
    for blocks in results:
        np.testing.assert_array_equal(blocks, format.encode(weight))


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e9])
def test_refuses_weights_that_no_scale_holds(value):
    with pytest.raises(InvalidArgument, match="cannot quantize"):
        INT8.encode(np.float32([[1, value]]))


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_a_slice_of_the_encoded_array_is_that_of_the_matrix(format):
    encoded = format.encode(weights(5, 114))
    assert (encoded.shape, encoded.dtype, encoded.nbytes) == (format.shape(5, 114), format.dtype, format.nbytes(5, 114))
    part = encoded[:, format.slice(range(32, 70))]
    np.testing.assert_array_equal(format.recode(part, FLOAT32, 38), format.decode(encoded)[:, 32:70], strict=True)
