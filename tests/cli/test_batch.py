import json
import math
import subprocess
import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import jaxllm
from jaxllm.cli.main import main
from jaxllm.serve.batch.files import Results, read_jobs
from tests.serve.counting_server import counted
from tests.serve.parrot_server import say
from tests.serve.servers import ROOT, until

CHAT = [{"role": "user", "content": "Hello"}]


def batch(*arguments):
    with pytest.raises(SystemExit) as caught:
        main(["batch", *map(str, arguments)])
    return caught.value.code


def write(path, jobs):
    path.write_text("".join(json.dumps(job) + "\n" for job in jobs))
    return path


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["line"])


@pytest.fixture
def local(llm, monkeypatch):
    """The command uses the model that is already loaded."""
    monkeypatch.setattr("jaxllm.cli.target.LLM", lambda: nullcontext(llm))


def test_good_and_bad_jobs(tmp_path, llm, local):
    good = [
        {"id": "a", "prompt": "The lazy\u2028dog", "seed": None, "stop": None, "messages": None},
        {"id": 7, "prompt": ["Hello", [5, 6]], "max_tokens": 3.0, "temperature": 1, "seed": 4},
        {"messages": CHAT, "logprobs": 1, "remarks": "mine"},
    ]
    bad = {
        b'{"prompt": "a"': "not valid JSON",
        b'"a"': "a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "\\ud800"}': "surrogate",
        b'{"id": 1}': "either prompt or messages",
        b'{"prompt": "a", "top_p": 3}': "top_p must be",
        b'{"prompt": "a", "max_token": 3}': "did you mean max_tokens",
        b'{"prompt": "a", "n": 2}': "n is not supported",
        b'{"prompt": "a", "chat_template_kwargs": {"a": 1}}': "chat_template_kwargs is not supported",
        b'{"prompt": ["a", ""]}': "prompt 1: prompt is empty",
        b'{"prompt": [["a"]]}': "nested",
    }
    lines = [*(json.dumps(job, ensure_ascii=False).encode() for job in good), b" ", *bad]
    (jobs := tmp_path / "jobs.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    for _ in range(2):
        assert batch(jobs, tmp_path / "out.jsonl", "--max-tokens=5", "--temperature=0") == 0
    results = read(tmp_path / "out.jsonl")
    expected = [
        [llm.generate(good[0]["prompt"], max_tokens=5, temperature=0)],
        llm.generate(["Hello", [5, 6]], max_tokens=3, seed=4),
        [llm.chat(CHAT, max_tokens=5, temperature=0)],
    ]
    for result, job, completions in zip(results[:3], good, expected, strict=True):
        assert (result["status"], result["id"], result["request"]) == ("finished", job.get("id"), job)
        assert [(c["text"], c["token_ids"]) for c in result["choices"]] == [(c.text, c.token_ids) for c in completions]
        assert result["compute_seconds"] > 0
    for line, (result, message) in enumerate(zip(results[3:], bad.values(), strict=True), 5):
        assert (result["line"], result["status"]) == (line, "failed")
        assert result["error"].startswith(f"line {line}") and message in result["error"]


def test_strict_exits_with_1_while_the_file_has_a_job_that_failed(tmp_path, local):
    good, out = {"prompt": "a", "max_tokens": 1}, tmp_path / "out"
    jobs = write(tmp_path / "jobs", [good, {"prompt": ""}])
    assert [batch(jobs, out, *flags) for flags in (["--strict"], ["--strict"], [])] == [1, 1, 0]
    assert batch(write(jobs, [good, good | {"prompt": "b"}]), out, "--strict") == 0


def test_results_are_json_though_a_job_has_nan(tmp_path, local):
    jobs = write(tmp_path / "jobs", [{"id": math.nan, "prompt": "a", "max_tokens": 1, "weight": [-math.inf]}])
    for _ in range(2):
        assert batch(jobs, tmp_path / "out") == 0
    result = json.loads((tmp_path / "out").read_text(), parse_constant=pytest.fail)
    assert (result["status"], result["id"], result["request"]["weight"]) == ("finished", None, [None])


def test_a_full_disk_names_the_file(tmp_path, local, capsys):
    assert batch(write(tmp_path / "jobs", [{"prompt": "a", "max_tokens": 1}]), "/dev/full") == 1
    assert "cannot write /dev/full: No space left on device" in capsys.readouterr().err


def test_a_log_gets_lines_of_progress(tmp_path, narrow_server, capsys, monkeypatch):
    monkeypatch.setattr("jaxllm.base.progress.LOG_SECONDS", 0.01)
    jobs = write(tmp_path / "jobs", [{"prompt": [5], "max_tokens": 50}] * 2)
    assert batch(jobs, tmp_path / "out", "--server", narrow_server.address) == 0
    assert "Running jobs: 1 of 2 (50%) after" in capsys.readouterr().err


def test_jobs_share_steps(tmp_path, llm, local):
    jobs = write(tmp_path / "jobs", [{"prompt": [n]} for n in range(3, 35)])
    before = llm._engine.load().steps
    assert batch(jobs, tmp_path / "out", "--max-tokens=64", "--ignore-eos") == 0
    assert llm._engine.load().steps - before < 32 * 64 / 2


def test_a_kill_loses_and_repeats_nothing_on_a_server_that_is_overloaded(tmp_path, narrow_server):
    jobs, out = write(tmp_path / "jobs", [{"prompt": [5] * (1 + n % 7)} for n in range(20)]), tmp_path / "out"
    arguments = [jobs, out, "--server", narrow_server.address, "--max-tokens=8"]
    with subprocess.Popen([sys.executable, "-m", "jaxllm", "batch", *arguments], cwd=ROOT) as first:
        until(lambda: out.exists() and out.stat().st_size)
        first.kill()
    out.write_bytes(out.read_bytes()[:-9])
    assert batch(*arguments) == 0
    assert [(result["line"], result["choices"][0]["token_ids"]) for result in read(out)] == [
        (n + 1, counted(1 + n % 7, 8)) for n in range(20)
    ]


def test_a_fault_of_the_run_fails_no_job(tmp_path, narrow_server, capsys):
    jobs, out = write(tmp_path / "jobs", [{"prompt": "a"}]), tmp_path / "out"
    for flags, message in [("--top-p=2", "top_p"), ("--mesh=1x2", "no effect")]:
        assert batch(jobs, out, "--server", narrow_server.address, flags) == 2
        assert message in capsys.readouterr().err
    assert not out.exists()


def test_an_edited_file_runs_only_what_is_new(tmp_path):
    a, b, c = ({"prompt": text} for text in "abc")
    with closing(Results(tmp_path / "out")) as results:
        for job in read_jobs(write(tmp_path / "jobs", [a, b, b])):
            results.add(job, {})
    with closing(Results(tmp_path / "out")) as results:
        assert [job.line for job in results.unanswered(read_jobs(write(tmp_path / "jobs", [c, a, b, b, b])))] == [1, 5]


@pytest.mark.parametrize("text", ['{"prompt": "a"}\n', '{"prompt": "a"}', "notes"])
def test_other_files_are_not_written_to(tmp_path, capsys, text):
    (path := tmp_path / "mine").write_text(text)
    assert batch(path, path) == 2
    assert "is not a result" in capsys.readouterr().err
    assert path.read_text() == text


def test_two_runs_cannot_share_results(tmp_path, capsys):
    with closing(Results(tmp_path / "out")):
        assert batch(write(tmp_path / "jobs", []), tmp_path / "out") == 2
    assert "another run" in capsys.readouterr().err


def test_a_utf16_file_that_was_cut_short_loses_only_its_last_line(tmp_path):
    (path := tmp_path / "jobs").write_bytes('{"prompt": "é"}\r\n{"prompt": "b"}'.encode("utf-16")[:-1])
    whole, cut = read_jobs(path)
    assert (whole.request, whole.error) == ({"prompt": "é"}, None) and "save the file as UTF-8" in cut.error


def test_utf16_is_read_and_a_json_list_is_explained(tmp_path):
    (path := tmp_path / "jobs").write_text('{"prompt": "é"}\r\n', encoding="utf-16")
    assert [job.request for job in read_jobs(path)] == [{"prompt": "é"}]
    path.write_text(json.dumps([{"prompt": "a"}], indent=2))
    with pytest.raises(jaxllm.InvalidArgument, match="one job on each line"):
        read_jobs(path)


def openai_line(name, route, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{route}", "body": {"model": "gpt-4o", **body}}


@pytest.mark.parametrize("remote", [False, True])
def test_openais_lines_beside_ours(request, tmp_path, llm, local, remote):
    digits = {"structured_outputs": {"regex": "[0-9]{3}"}}
    jobs = [
        openai_line("chat", "chat/completions", messages=CHAT, max_completion_tokens=3, n=2, seed=1, temperature=1),
        openai_line("text", "completions", prompt="Hello", **digits),
        openai_line("response", "responses", input="Hello"),
        openai_line("vector", "embeddings", input=["Hello", [5, 6]]),
        {"prompt": "Hello", "url": "a column", "body": "another", "regex": "[0-9]{3}"},
        openai_line("hot", "chat/completions", messages=CHAT, top_p=2),
        openai_line("image", "images/generations", prompt="a"),
    ]
    flags = [
        "--temperature=0",
        "--max-tokens=5",
    ]
    flags += [f"--server={request.getfixturevalue('server').address}"] if remote else []
    for _ in range(2):
        assert batch(write(tmp_path / "jobs", jobs), tmp_path / "out", *flags) == 0
    results = read(tmp_path / "out")
    assert [result.get("custom_id") for result in results] == [job.get("custom_id") for job in jobs]
    chat, text, response, vector = (result["response"]["body"] for result in results[:4])
    expected = [one.text for one in llm.chat(CHAT, n=2, max_tokens=3, seed=1)]
    assert [choice.message.content for choice in ChatCompletion.model_validate(chat).choices] == expected
    number = llm.generate("Hello", regex="[0-9]{3}", temperature=0).text
    assert text["choices"][0]["text"] == results[4]["choices"][0]["text"] == number
    assert Response.model_validate(response).output_text == llm.chat(CHAT, max_tokens=5, temperature=0).text
    found = [one.embedding for one in CreateEmbeddingResponse.model_validate(vector).data]
    np.testing.assert_allclose(found, llm.embeddings(["Hello", [5, 6]]), atol=1e-4)
    for result, param in zip(results[5:], ("top_p", "url"), strict=True):
        assert (result["response"]["status_code"], result["response"]["body"]["error"]["param"]) == (400, param)
        assert result["error"]["message"].startswith(f"line {result['line']}: {param} must be")


def test_a_job_with_tools(tmp_path, parrot):
    said = say('<think>Hm.</think><tool_call>{"name": "now", "arguments": {}}</tool_call>')
    job = {"messages": [{"role": "user", "content": said}], "tools": [{"name": "now"}]}
    assert batch(write(tmp_path / "jobs", [job]), tmp_path / "out", f"--server={parrot.address}", "--api-key=key") == 0
    (choice,) = read(tmp_path / "out")[0]["choices"]
    assert (choice["text"], choice["reasoning"], choice["finish_reason"]) == ("", "Hm.", "tool_calls")
    assert [call["function"] for call in choice["tool_calls"]] == [{"name": "now", "arguments": "{}"}]


def test_choices_limit_an_answer_only_if_they_are_texts(tmp_path, llm, local, capsys):
    jobs = [{"prompt": "Hello", "choices": choices} for choices in (["red"], [1, 2.5], {"text": ["red"]})]
    assert batch(write(tmp_path / "jobs", jobs), tmp_path / "out", "--seed=0", "--max-tokens=5") == 0
    free = llm.generate("Hello", seed=0, max_tokens=5).text
    assert [result["choices"][0]["text"] for result in read(tmp_path / "out")] == ["red", free, free]
    assert capsys.readouterr().err.count("is answered with one of them") == 1
