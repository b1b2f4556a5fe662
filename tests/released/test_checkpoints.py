import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import jaxllm
from tests.released.record import RELEASED

VERSION_1 = Path(__file__).parents[1] / "weights" / "version-1"
LATER = {
    "version-2/mxfp4": "7c787485119d61dfb7426a33042ef52e1b9d6934df63ff80eafbd1c096be7a8a",  # gpt-oss
    "version-3/mixed": "482ed294aa3d37e5ef61f11fda593894095caae6dba4a7960468853a8833b485",  # Llama
}


def checksum(folder):
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()):
        digest.update(name.encode() + hashlib.sha256((folder / name).read_bytes()).digest())
    return digest.hexdigest()


@pytest.mark.parametrize("name", RELEASED["checkpoints"])
def test_version_1_checkpoints_were_not_rewritten(name):
    """They stand for the files that users hold. A new stored form takes a new folder beside them."""
    assert checksum(VERSION_1 / name) == RELEASED["checkpoints"][name]


@pytest.mark.parametrize("name", RELEASED["checkpoints"])
def test_version_1_checkpoints_still_give_their_logits(name):
    """The logits are those of transformers, on the dequantized weights."""
    expected = json.loads((VERSION_1 / name / "expected.json").read_text())
    with jaxllm.LLM(VERSION_1 / name, dtype="float32", kernels="xla", mesh="1x1") as llm:
        np.testing.assert_allclose(llm.logits(expected["token_ids"]), expected["logits"], atol=1e-3)


@pytest.mark.parametrize("name", LATER)
def test_later_checkpoints_give_their_logits(name):
    """Like those of version 1, their files never change."""
    folder = VERSION_1.parent / name
    assert checksum(folder) == LATER[name]
    expected = json.loads((folder / "expected.json").read_text())
    with jaxllm.LLM(folder, dtype="float32", kernels="xla", mesh="1x1") as llm:
        np.testing.assert_allclose(llm.logits(expected["token_ids"]), expected["logits"], atol=1e-3)
