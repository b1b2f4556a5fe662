"""The quantized models that make.py wrote, and copies of them with changes."""

import hashlib
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent
IDS = [5, 17, 9, 30, 3, 22]
DTYPES = {"F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
DTYPES |= {"I8": "i1", "I32": "i4", "I64": "i8"}


def digest(values):
    assert values.dtype == np.float32
    return hashlib.sha256((values + 0).tobytes()).hexdigest()[:16]  # the sum turns -0 into 0


def expected(sample):
    return json.loads((FOLDER / sample / "expected.json").read_text())


def copy(sample, folder, **settings):
    """With other settings in its quantization_config."""
    folder = shutil.copytree(FOLDER / sample, folder / sample)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    stored = deserialize((folder / "model.safetensors").read_bytes())
    return {name: np.frombuffer(x["data"], DTYPES[x["dtype"]]).reshape(x["shape"]).copy() for name, x in stored}


def save(tensors, path):
    save_file({name: values.copy(order="C") for name, values in tensors.items()}, path)


def rewritten(sample, folder, change, **settings):
    """With its tensors as `change` leaves them."""
    tensors = load(folder := copy(sample, folder, **settings))
    change(tensors)
    save(tensors, folder / "model.safetensors")
    return folder


def in_early_form(sample, folder, file, weights, settings=None):
    """As before transformers knew of quantizers: the settings in a file of their own, and any name for the weights."""
    folder = copy(sample, folder)
    config = json.loads((folder / "config.json").read_text())
    own = config.pop("quantization_config")
    del own["quant_method"]
    (folder / file).write_text(json.dumps(settings or own))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").rename(folder / weights)
    return folder
