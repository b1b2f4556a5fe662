"""Whatever a jobs file holds, each line gets one result, which is JSON, and a second run has nothing to do."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm import JaxllmError
from jaxllm.serve.batch.files import Results, read_jobs
from jaxllm.serve.batch.native import JobBody
from jaxllm.serve.batch.run import run_jobs

texts = st.text(st.characters(exclude_categories=()), max_size=6)  # with lone surrogates
scalars = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | texts
keys = st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "arguments", "tools"]) | texts
values = st.recursive(
    scalars, lambda one: st.lists(one, max_size=3) | st.dictionaries(keys, one, max_size=3), max_leaves=6
)
messages = st.builds(dict.__or__, st.just({"role": "user", "content": "a"}), st.dictionaries(keys, values, max_size=2))
jobs = st.builds(
    dict.__or__,
    st.just({})
    | st.fixed_dictionaries({"prompt": texts})
    | st.fixed_dictionaries({"messages": st.lists(messages, max_size=2)}),
    st.dictionaries(st.sampled_from([*JobBody.model_fields, *JobBody.unsupported][:40]) | texts, values, max_size=2),
)
whole = (jobs | values).map(lambda job: json.dumps(job).encode())
damaged = st.builds(
    lambda line, at, data: line[:at] + data + line[at + 1 :], whole, st.integers(0, 30), st.binary(max_size=3)
)
files = st.builds(bytes.join, st.sampled_from([b"\n", b"\r\n"]), st.lists(whole | damaged | st.binary(), max_size=4))


@given(files)
def test_a_jobs_file(llm, tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("batch")
    (path := folder / "jobs.jsonl").write_bytes(data)
    try:
        read = read_jobs(path)
    except JaxllmError as error:
        assert str(path) in str(error)
        return
    with closing(Results(folder / "out")) as results:
        run_jobs(llm, read, results, {"max_tokens": 2})
    written = [json.loads(line, parse_constant=pytest.fail) for line in (folder / "out").read_text().splitlines()]
    assert sorted(result["line"] for result in written) == [job.line for job in read]
    for result in written:
        assert result["status"] == "finished" or result["error"].startswith(f"line {result['line']}")
        assert "internal error" not in (result["error"] or "")
    with closing(Results(folder / "out")) as results:
        assert results.unanswered(read) == []


@given(st.lists(whole | damaged | values.map(lambda v: json.dumps({"line": v, "request": v}).encode()), max_size=3))
def test_a_results_file_is_resumed_or_left_alone(tmp_path_factory, lines):
    (path := tmp_path_factory.mktemp("batch") / "out").write_bytes(data := b"\n".join(lines))
    try:
        Results(path).close()
    except JaxllmError as error:
        assert str(path) in str(error) and path.read_bytes() == data
    else:
        assert data.startswith(path.read_bytes().removesuffix(b"\n"))
