import codecs

import pytest

from jaxllm.base.errors import InvalidArgument
from jaxllm.base.jsonfile import read_json

TEXT = '{\r\n"name": "café ▁"\r\n}\r\n'


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be")],
)
def test_encodings(tmp_path, data):
    path = tmp_path / "config.json"
    path.write_bytes(data)
    assert read_json(path) == {"name": "café ▁"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n"b"', "not valid JSON.*line 2"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1]", "must hold a JSON object"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
    ids=["empty", "cut", "deep", "list", "latin-1", "lfs"],
)
def test_refusals_name_the_file(tmp_path, data, message):
    path = tmp_path / "config.json"
    path.write_bytes(data)
    with pytest.raises(InvalidArgument, match=rf"config\.json.*{message}"):
        read_json(path)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(InvalidArgument, match=r"cannot read .*config\.json"):
        read_json(tmp_path / "config.json")
