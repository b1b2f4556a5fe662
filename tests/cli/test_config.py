import dataclasses
import re

import click
import pytest

from jaxllm.base.declare import integer, option
from jaxllm.base.errors import InvalidArgument
from jaxllm.cli import serve, worker
from jaxllm.cli.config import config_flag
from jaxllm.cli.flags import Flag, flags, model_options
from jaxllm.cli.main import main

WORDS = ["--mesh=2x1", "--port=7", "--queue-timeout=1.5", "--no-http", "--stage-layers=1,2"]
WORDS += ["--cors-origin=http://a", "--cors-origin=*", '--partition-rules={"experts": null}']
SAMPLES = {
    "a.yaml": "mesh: 2x1\nport: 7\nqueue_timeout: 1.5\nhttp: no\nstage-layers: [1, 2]\n"
    "cors-origin:\n  - http://a\n  - '*'\npartition_rules: {experts: null}\nquantize: ~\n",
    "a.json": '{\n\t"mesh": "2x1", "port": 7, "queue-timeout": 15e-1, "http": false, "stage_layers": [1, 2],\n'
    '\t"cors_origin": ["http://a", "*"], "partition-rules": {"experts": null}, "quantize": null}',
    "a.TOML": 'mesh = "2x1"\nport = 7\nqueue-timeout = 1.5\nno-http = true\nstage_layers = [1, 2]\n'
    """cors_origin = ["http://a", "*"]\npartition_rules = '{"experts": null}'\n""",
}


@pytest.fixture
def read(tmp_path):
    def read(text, *words, name="a.yaml", command=serve.command, encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return command.make_context("jaxllm", [f"--config={tmp_path / name}", *words])

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_equals_its_flags(read, name, encoding):
    text = SAMPLES[name].replace("\n", "\r\n")
    assert read(text, name=name, encoding=encoding).params == serve.command.make_context("jaxllm", [*WORDS]).params


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("api_key: 0x1F", "0x1F"),
        ("api_key: 00123", "00123"),
        ("api_key: 'null'", "null"),
        ("revision: 1.10", "1.10"),
        ("revision: 1e3", "1e3"),
        ("revision: 2024-01-02", "2024-01-02"),
        ("served_model_name: no", "no"),
        ("served_model_name: 1:30", "1:30"),
        ("queue_timeout: 1e3", 1000),
        ("port: 010", 10),
        ("speculate: Off", False),
        ("cors_origin: http://a", ("http://a",)),
        ("local_device_ids: 0", "0"),
    ],
)
def test_yaml_values_are_as_written(read, line, value):
    assert read(line).params[line.partition(":")[0]] == value


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "max_contxt: 9", "unknown key 'max_contxt'; did you mean max-context?"),
        ("yaml", "8000: port", "unknown key '8000'"),
        ("yaml", "config: b.yaml", "unknown key 'config'"),
        ("toml", "[serve]\nport = 1", "unknown key 'serve'"),
        ("yaml", "port: 1\nport: 2", "port is set twice"),
        ("yaml", "http_port: ~\nhttp-port: 2", "http-port is set twice"),
        ("yaml", "http: yes\nno-http: yes", "no-http is set twice"),
        ("json", '{"port": 1, "port": 2}', "port is set twice"),
        ("toml", "port = 1\nport = 2\n", "port is set twice"),
        ("toml", "port = 1\nport = 2", "port is set twice"),
        ("yaml", "mesh: 0x4", "mesh must be STAGESxTENSOR"),
        ("toml", "mesh = 0x4", "mesh must be STAGESxTENSOR"),
        ("yaml", "grace-period: 1:30", "grace-period must be a number"),
        ("yaml", "max_queue: 1e3", "max_queue must be a whole number"),
        ("yaml", "http-port: 70000", "http-port must be an integer from 0 to 65535"),
        ("json", '{"port": true}', "port must be a whole number"),
        ("yaml", "port: [1]", "port must be a whole number"),
        ("yaml", "http: maybe", "http must be true or false"),
        ("yaml", "host: [a, b]", "host must be text"),
        ("toml", "api_key = 0x1F", "api_key must be text"),
        ("toml", "revision = 2024-01-02", "revision must be text"),
        ("yaml", "api_key:", "api_key has no value"),
        ("yaml", "partition_rules: {experts: tensor, experts: ~}", "partition_rules must be a mapping"),
        ("yaml", "host: &a [*a]", "line 1 is nested too deeply"),
        ("yaml", "port: 1\n---\nport: 2", "not valid YAML at line 1 to 2"),
        ("yaml", "- port", "must map keys to values"),
        ("yaml", "\n", "is empty"),
        ("toml", "port\xa0= 1", "invisible character U+00A0"),
        ("yaml", "host: a\u200b", "invisible character U+200B"),
        ("ini", "port=1", "must end in one of .yaml"),
        pytest.param("json", "[" * 100_000, "nested too deeply", id="deep"),
        ("yaml", "api_key: *SECRET", "not valid YAML at line 1"),
        ("yaml", "api_key: !SECRET a", "starts with !"),
        ("yaml", "api_key: 'SECRET", "not valid YAML"),
        ("yaml", "api_key: SECRETé", "api_key must be"),
        ("yaml", "cluster_token: [SECRET]", "cluster_token must be text"),
        ("yaml", "api_kye: SECRET", "did you mean api-key?"),
        ("yaml", "{api_key:SECRET}", "unknown key 'api_key...'"),
        ("yaml", "dtype: auto\n  api_key=SECRET", "dtype must be"),
        ("yaml", "otlp_endpoint: me:SECRET@collector", "otlp_endpoint must be a URL"),
        ("toml", "api_key = SECRET", "not valid TOML at line 1"),
        ("json", '{"api_key": SECRET}', "not valid JSON at line 1"),
    ],
)
def test_an_error_names_the_file_and_the_key_but_no_value(read, suffix, text, message):
    with pytest.raises(InvalidArgument, match=rf"a\.{suffix}.*{re.escape(message)}") as raised:
        read(text, name=f"a.{suffix}")
    assert "SECRET" not in str(raised.value)


def test_the_command_line_overrides_files_and_a_file_the_one_before(read, tmp_path):
    (later := tmp_path / "b.toml").write_text("port = 2\nhttp_port = 2")
    text = "model: a\nhttp: no\nport: 1\nhttp_port: 1\nmax_queue: 1\ncors_origin: [http://a]"
    with read(text, "b", "--http", "--port=3", "--cors-origin=*", f"--config={later}") as context:
        names = ("http", "port", "http_port", "max_queue", "cors_origin")
        assert [context.params[name] for name in names] == [True, 3, 2, 1, ("*",)]
        assert (model_options(context.params).model, model_options(context.params, "b").model) == ("a", "b")


@pytest.mark.parametrize("text", ["# nothing yet\n", "---\n"])
def test_a_file_of_comments_sets_nothing(read, text):
    assert read(text).params == serve.command.make_context("jaxllm", []).params


def test_a_new_declaration_is_a_new_key(read):
    declared = dataclasses.make_dataclass("New", [("new_count", int, option(1, "New.", integer(0), int))])
    command = click.command()(config_flag(flags(declared)(lambda **values: None)))
    assert read("new-count: 4", command=command).params == {"new_count": 4}


@pytest.mark.parametrize("command", [serve.command, worker.command])
def test_every_flag_can_be_in_a_file(command):
    assert [one.name for one in command.params if isinstance(one, click.Option) and not isinstance(one, Flag)] == [
        "config"
    ]


def test_a_worker_takes_its_own_keys(read):
    assert read("join: a:7000\nmemory: 1GB", command=worker.command).params["memory"] == "1GB"
    with pytest.raises(InvalidArgument, match="unknown key 'mesh'"):
        read("mesh: 1x1", command=worker.command)


def test_a_missing_file_exits_with_2(tmp_path, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["serve", "--config", str(tmp_path / "gone.yaml")])
    assert ended.value.code == 2 and "gone.yaml: No such file" in capsys.readouterr().err
