import dataclasses
import importlib
import inspect
import pkgutil
import re
from inspect import Parameter

import pytest

import jaxllm
from tests.released.record import RELEASED

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def default_of(function, parameter):
    field = getattr(function, "__dataclass_fields__", {}).get(parameter.name)
    return field.default_factory() if field and field.default_factory is not dataclasses.MISSING else parameter.default


def assert_takes(function, arguments):
    """Every call that fitted `arguments` still fits, and means the same."""
    old = inspect.signature(eval(f"lambda {' '.join(arguments.split())}: None")).parameters
    new = inspect.signature(function).parameters
    for position, (name, was) in enumerate(old.items()):
        if was.kind in STARRED:
            assert was.kind in [now.kind for now in new.values()], f"{was} is gone"
            continue
        assert name in new, f"{name} is gone"
        assert new[name].kind in (was.kind, Parameter.POSITIONAL_OR_KEYWORD), f"{name} is passed in another way"
        assert was.kind not in POSITIONAL or list(new).index(name) == position, f"{name} has moved"
        assert was.default is Parameter.empty or default_of(function, new[name]) == was.default, f"default of {name}"
    for name, now in new.items():
        assert name in old or now.kind in STARRED or now.default is not Parameter.empty, f"{name} is new, and required"


def test_names():
    assert set(RELEASED["python"]["names"]) <= set(jaxllm.__all__)
    assert all(hasattr(jaxllm, name) for name in jaxllm.__all__)


def test_version():
    assert tuple(map(int, re.match(r"(\d+)\.(\d+)\.(\d+)", jaxllm.__version__).groups())) >= (0, 1, 0)


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_functions_and_constructors(name):
    assert_takes(pkgutil.resolve_name(f"jaxllm:{name}"), RELEASED["functions"][name])


def test_options():
    from jaxllm.options import Options

    assert_takes(Options, RELEASED["functions"]["LLM"])
    for name, choices in RELEASED["choices"].items():
        assert [getattr(Options(**{name: choice}), name) for choice in choices] == choices


@pytest.mark.parametrize("name", ["Chunk", "Completion", "Sampling", "Score", "Timing", "Usage"])
def test_dataclasses_have_their_arguments_as_fields(name):
    fields = {field.name for field in dataclasses.fields(getattr(jaxllm, name))}
    assert fields >= {argument.split("=")[0].strip() for argument in RELEASED["functions"][name].split(",")} - {"*"}


def test_methods(llm, keyed_server):
    with jaxllm.Client(keyed_server.address) as client, llm.session() as session:
        for owner, tables in [(llm, ["shared", "LLM"]), (client, ["shared"]), (session, ["session"])]:
            assert hasattr(owner, "__enter__") and hasattr(owner, "__exit__")
            for table in tables:
                for name, arguments in RELEASED["methods"][table].items():
                    assert_takes(getattr(owner, name), arguments)


def test_properties(llm):
    assert [name for name in RELEASED["python"]["config"] if not hasattr(llm.config, name)] == []
    assert set(RELEASED["python"]["partition_specs"]) <= set(llm.partition_specs)
    assert llm.mesh.axis_names == ("stage", "tensor")


@pytest.mark.parametrize(
    ("name", "bases"),
    [
        ("JaxllmError", [Exception]),
        ("InvalidArgument", [jaxllm.JaxllmError, ValueError]),
        ("Overloaded", [jaxllm.JaxllmError]),
        ("Unavailable", [jaxllm.JaxllmError]),
        ("Aborted", [jaxllm.Unavailable]),
    ],
)
def test_errors(name, bases):
    error = getattr(importlib.import_module("jaxllm.errors"), name)
    assert all(issubclass(error, base) for base in bases)
    assert str(error("a message")) == "a message"
    assert name == "Aborted" or error is getattr(jaxllm, name)


def test_harness():
    pytest.importorskip("lm_eval")
    from lm_eval.api.registry import get_model

    from jaxllm.harness import HarnessLM

    assert_takes(HarnessLM, "pretrained='HuggingFaceTB/SmolLM2-360M-Instruct', **options")
    assert get_model("jaxllm") is HarnessLM
