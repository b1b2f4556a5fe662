"""Small weight folders, written by the safetensors library."""

import json

import numpy as np
from safetensors.numpy import save_file

from jaxllm.weights.source import Slice

INDEX = "model.safetensors.index.json"


def random_tensors(dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"norm": (70,), **{f"layers.{layer}.weight": (200, 70) for layer in range(4)}}
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def write_folder(folder, tensors, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"part {number % shards}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def whole(source):
    return [Slice(name, range(source.info(name).shape[0])) for name in source.names()]


def assert_holds(source, tensors):
    """The source has exactly these tensors: whole, by rows, and by rows and columns."""
    assert set(source.names()) == set(tensors)
    source.fetch(whole(source))
    for name, tensor in tensors.items():
        info = source.info(name)
        assert (info.shape, info.format.name) == (tensor.shape, tensor.dtype.name)
        cases = [(Slice(name, range(len(tensor))), tensor), (Slice(name, range(3, 9)), tensor[3:9])]
        cases.append((Slice(name, range(5, 5)), tensor[:0]))
        if tensor.ndim == 2:
            cases.append((Slice(name, range(1, len(tensor)), range(7, 20)), tensor[1:, 7:20]))
        for part, expected in cases:
            values = source.read(part)
            assert (values.dtype, values.shape) == (expected.dtype, expected.shape)
            assert values.tobytes() == expected.tobytes()
