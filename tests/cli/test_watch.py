"""`jaxllm batch --watch`. tests/serve/test_claims.py has the races between runners."""

import json
import os
import re
import resource
import runpy
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress

import pytest

from jaxllm.cluster.launch import free_port
from jaxllm.serve.batch.arrivals import looks_unfinished
from jaxllm.serve.batch.watch import Watcher, WatchOptions
from tests.cli.test_batch import CHAT, batch, openai_line, read, write
from tests.serve.counting_server import FATAL_TOKEN, counted
from tests.serve.servers import ROOT, counting_server, until

QUICK = ["--settle=0.02", "--max-tokens=3"]
ENDLESS = {"prompt": [5], "max_tokens": 400_000}
DOOMED = """
import os, jaxllm.cli.batch, jaxllm.cli.main
jaxllm.serve.batch.answers.read_jobs = lambda path: os.write(1, b"x") and os.kill(os.getpid(), 9)
os.fork(), os.fork()  # four runners
jaxllm.cli.main.main()
"""


@pytest.fixture(scope="module")
def address(tiny_llama):
    with counting_server(tiny_llama) as server:
        yield server.ready().address


@pytest.fixture
def jobs(tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    return folder


@pytest.fixture
def drain(jobs, address):
    """A runner in this process, until the folder is done."""
    return lambda *flags: batch("--watch", jobs, "--until-done", f"--server={address}", *QUICK, *flags)


@pytest.fixture
def start(jobs, address, tmp_path_factory):
    def start(*flags, **options):
        command = [sys.executable, "-m", "jaxllm", "batch", "--watch", jobs, f"--server={address}", *QUICK, *flags]
        with (log := tmp_path_factory.mktemp("runner") / "log").open("w") as file:
            process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, stderr=file, **options))
        stack.callback(process.kill)
        process.log = log.read_text
        return process

    with ExitStack() as stack:
        yield start


def lengths(count, **more):
    return [{"prompt": [5] * (n + 1), **more} for n in range(count)]


def tokens(path):
    return [result["choices"][0]["token_ids"] for result in read(path)]


def held_answers(jobs):
    """The lines that the runners have written and not published."""
    files = [path for path in jobs.glob("results/.claims/*/*") if path.name != "token"]
    try:
        return [line for path in files if path.is_file() for line in path.read_text().splitlines()]
    except FileNotFoundError:
        return []


def phases(jobs):
    return [path.name.split(",")[0] for path in jobs.glob("results/.claims/*/token/*")]


def test_runners_share_files_as_they_appear(jobs, start):
    runners = [start() for _ in range(2)]
    until(lambda: all("watching" in runner.log() for runner in runners))
    names = [write(jobs / f"{n}.jsonl", lengths(3, max_tokens=20)).name for n in range(12)]
    until(lambda: all((jobs / "results" / name).exists() for name in names))
    for runner in runners:
        runner.terminate()
    assert [runner.wait() for runner in runners] == [0, 0]
    assert all(tokens(jobs / "results" / name) == [counted(n, 20) for n in (1, 2, 3)] for name in names)
    taken = [re.findall(r"taking .*/(.*)", runner.log()) for runner in runners]
    assert sorted(name for own in taken for name in own) == sorted(names) and all(taken)


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP", "SIGTERM", pytest.param("SIGINT", marks=pytest.mark.slow)])
def test_another_runner_goes_on_from_the_finished_answers(jobs, start, drain, name, capsys):
    """After a signal that it can handle, a runner's claim is free, so its timeout does not matter."""
    write(jobs / "a.jsonl", [*lengths(2, max_tokens=3), {"prompt": [5]}])
    fate, dies = signal.Signals[name], name in ("SIGKILL", "SIGSTOP")
    longest = 600 if fate == signal.SIGSTOP else ENDLESS["max_tokens"]  # one that wakes has an answer to offer
    first = start(f"--claim-timeout={0.3 if dies else 86400}", f"--max-tokens={longest}", "--until-done")
    until(lambda: len(held_answers(jobs)) == 2)
    first.send_signal(fate)
    assert fate == signal.SIGSTOP or first.wait() == (-fate if dies else 128 + fate)
    finished, results = held_answers(jobs), jobs / "results/a.jsonl"
    assert not results.exists() and drain() == 0
    assert results.read_text().splitlines()[:2] == finished
    assert tokens(results) == [counted(1, 3), counted(2, 3), counted(1, 3)]
    assert (f"-{first.pid}-" in capsys.readouterr().err) == dies
    if fate == signal.SIGSTOP:
        before = results.read_bytes(), results.stat().st_ino
        first.send_signal(signal.SIGCONT)
        assert first.wait() == 0 and "another runner has taken" in first.log()
        assert (results.read_bytes(), results.stat().st_ino) == before and not held_answers(jobs)


def test_a_living_runner_keeps_its_claim_whatever_the_dates_say(jobs, start):
    os.utime(write(jobs / "a.jsonl", [ENDLESS]), (2**32, 2**32))
    start("--claim-timeout=5")
    until(lambda: phases(jobs) == ["held"])
    other, beats = Watcher(jobs, jobs / "results", WatchOptions(settle=0.01, claim_timeout=0.1)), set()
    while len(beats) < 4:  # longer than the other's own timeout
        for token in jobs.glob("results/.claims/*/token/*"):
            beats.add(token.name)
            with suppress(FileNotFoundError):
                os.utime(token, (0, 0))
        assert not other.look(lambda: pytest.fail("it took the claim"))
        time.sleep(0.02)


def test_names_encodings_and_both_kinds_of_line(jobs, drain, capsys):
    lines = [json.dumps(job) for job in ({"prompt": [5]}, openai_line("b", "chat/completions", messages=CHAT))]
    names = ["a b.jsonl", "-é 日本,\n.JSONL", "x" * 249 + ".jsonl", os.fsdecode(b"\xff.ndjson"), "token.json"]
    for name, encoding in zip(names, ["utf-8", "utf-8-sig", "utf-16", "utf-8", "utf-8"], strict=True):
        (jobs / name).write_bytes("\r\n".join(lines).encode(encoding))
    for name in [".a.jsonl.Xy12Zq", ".a.jsonl", "a.jsonl~", "#a.jsonl#", "a.jsonl.part", "4913", "jobs.txt"]:
        write(jobs / name, lengths(1))
    (jobs / "folder.jsonl").mkdir()
    (jobs / "nowhere.jsonl").symlink_to("nothing")
    os.mkfifo(jobs / "pipe.jsonl")
    sys.stderr.reconfigure(errors="backslashreplace")  # as a real one is
    assert drain("--strict") == 0
    assert sorted(os.listdir(jobs / "results")) == sorted([".claims", *names])
    for name in names:
        ours, openais = read(jobs / "results" / name)
        assert ours["choices"][0]["token_ids"] == counted(1, 3)
        assert (openais["custom_id"], openais["response"]["body"]["usage"]["completion_tokens"]) == ("b", 3)
    assert f"ignoring {jobs}/jobs.txt: a job file's name ends in .jsonl" in capsys.readouterr().err


def test_files_with_no_good_job_get_results_that_say_so(jobs, drain, tmp_path):
    (jobs / "empty.jsonl").touch()
    (jobs / "noise.jsonl").write_bytes(b"\x00\xff\nnot JSON")
    (jobs / "list.json").write_text(json.dumps(lengths(2), indent=2))
    out = tmp_path / "out"
    assert [drain(out, *flags) for flags in (["--strict"], ["--strict"], [])] == [1, 1, 0]
    assert read(out / "empty.jsonl") == [] and not (jobs / "results").exists()
    assert [(one["line"], one["status"]) for one in read(out / "noise.jsonl")] == [(1, "failed"), (2, "failed")]
    ((line, error),) = [(one["line"], one["error"]) for one in read(out / "list.json")]
    assert line == 0 and "one job on each line" in error
    (jobs / "noise.jsonl").unlink()
    write(jobs / "list.json", lengths(2))
    assert drain(out, "--strict") == 0 and tokens(out / "list.json") == [counted(1, 3), counted(2, 3)]


def test_a_file_that_was_taken_half_written_is_completed(jobs, drain):
    text, results = write(jobs / "a.jsonl", lengths(3)).read_text(), jobs / "results/a.jsonl"
    (jobs / "a.jsonl").write_text(text[:25])
    assert drain() == 0 and [result["status"] for result in read(results)] == ["finished", "failed"]
    first = read(results)[0]
    (jobs / "a.jsonl").write_text(text)
    assert drain("--strict") == 0
    assert read(results)[0] == first and tokens(results) == [counted(n, 3) for n in (1, 2, 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_looks_unfinished(tmp_path, encoding):
    path, line = tmp_path / "a.jsonl", '{"prompt": "é"}'
    for text, unfinished in [("", 1), (line, 0), (f"{line}\r\n", 0), (f"{line}\n{line[:-1]}", 1), ("bad\n", 0)]:
        path.write_bytes(text.encode(encoding))
        assert looks_unfinished(path) == unfinished, text
    with path.open("a"):
        assert looks_unfinished(path) == (sys.platform == "linux")


@pytest.fixture
def by_hand(jobs, monkeypatch):
    """Looks at the folder after so many seconds, and returns the prompts that were run. `during` follows each."""
    watcher, clock = Watcher(jobs, jobs / "results", WatchOptions()), [0.0]
    monkeypatch.setattr("jaxllm.serve.batch.arrivals.time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def look(seconds, during=lambda: None):
        def run(pending, results, wanted):
            for job in pending:
                if wanted():
                    prompts.append(job.request["prompt"])
                    results.add(job, {"status": "finished"})
                    during()
            return Counter(finished=len(prompts))

        prompts = []
        watcher.look(lambda: pytest.fail("too early") if seconds == 0 else run)
        clock[0] += seconds
        watcher.look(lambda: run)
        return "".join(prompts)

    return look


def prompts(letters):
    return [{"prompt": letter} for letter in letters]


def test_a_slow_writer_is_waited_for(jobs, by_hand):
    path = jobs / "a.jsonl"
    for count in (1, 2):
        write(path, prompts("ab"[:count]))
        assert by_hand(1.9) == ""
    with path.open("a") as file:
        file.write('{"prompt": ')
    assert by_hand(29) == "" and not (jobs / "results/a.jsonl").exists()
    with path.open("a") as file:
        file.write('"c"}')
    assert by_hand(2) == "abc"


def test_a_file_that_changes_or_goes_while_it_runs_is_not_published(jobs, by_hand):
    path, results = write(jobs / "a.jsonl", prompts("abc")), jobs / "results/a.jsonl"
    assert by_hand(2, lambda: write(path, prompts("abcd"))) == "a" and not results.exists()
    assert by_hand(2) == "bcd" and len(read(results)) == 4
    other = write(jobs / "b.jsonl", prompts("xy"))
    assert by_hand(2, other.unlink) == "x" and by_hand(60) == ""
    assert sorted(os.listdir(jobs / "results")) == [".claims", "a.jsonl"]
    assert os.listdir(jobs / "results/.claims") == ["a.jsonl"]


def test_a_file_that_is_dropped_again(jobs, by_hand):
    path, results = write(jobs / "a.jsonl", prompts("ab")), jobs / "results/a.jsonl"
    assert by_hand(2) == "ab"
    inode = results.stat().st_ino
    write(jobs / ".new", prompts("ba")).rename(path)
    assert by_hand(2) == "" and results.stat().st_ino == inode
    dates = path.stat().st_atime_ns, path.stat().st_mtime_ns
    until(lambda: write(jobs / ".new", prompts("bc")).stat().st_ctime_ns > path.stat().st_ctime_ns)
    os.utime((jobs / ".new").rename(path), ns=dates)  # the same size and date, as `cp -p` may give
    assert by_hand(2) == "c" and sorted(result["request"]["prompt"] for result in read(results)) == ["a", "b", "c"]
    results.unlink()
    assert by_hand(100) == ""
    path.touch()
    assert by_hand(2) == "bc"


def test_results_that_were_taken_away_are_not_made_again_by_a_new_runner(jobs, drain):
    write(jobs / "a.jsonl", lengths(1))
    assert drain() == 0
    (jobs / "results/a.jsonl").unlink()
    assert drain() == 0 and not (jobs / "results/a.jsonl").exists()


def test_results_of_plain_batch_are_resumed_and_other_files_are_left_alone(jobs, drain, address, capsys):
    (out := jobs / "results").mkdir()
    assert batch(write(jobs / "b.jsonl", lengths(1)), out / "b.jsonl", f"--server={address}", "--max-tokens=1") == 0
    write(jobs / "a.jsonl", lengths(1))
    write(jobs / "b.jsonl", lengths(2))
    (out / "a.jsonl").write_text("my notes")
    assert drain() == 1 and "is not a result of jaxllm batch; move that file away" in capsys.readouterr().err
    assert (out / "a.jsonl").read_text() == "my notes" and tokens(out / "b.jsonl") == [counted(1, 1), counted(2, 3)]


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_full_disk_is_waited_out(jobs, start):
    write(jobs / "a.jsonl", lengths(100))
    limit = resource.RLIMIT_FSIZE
    runner = start("--claim-timeout=0.1", preexec_fn=lambda: resource.setrlimit(limit, (30_000, -1)))
    until(lambda: runner.log().count("File too large") > 4)  # more often than a file may be to blame
    assert not (jobs / "results/a.jsonl").exists()
    resource.prlimit(runner.pid, limit, (-1, -1))
    until((jobs / "results/a.jsonl").exists)
    assert tokens(jobs / "results/a.jsonl") == [counted(n + 1, 3) for n in range(100)]


def test_a_file_that_kills_its_runners_is_set_aside(jobs, drain, address):
    path = write(jobs / "a.jsonl", lengths(1))
    command = [sys.executable, "-c", DOOMED, "batch", "--watch", jobs, f"--server={address}", "--until-done", *QUICK]
    deaths = subprocess.run([*command, "--claim-timeout=0.5"], cwd=ROOT, stdout=subprocess.PIPE).stdout.count(b"x")
    assert 0 < deaths <= 3
    (result,) = read(jobs / "results/a.jsonl")
    assert (result["line"], result["status"]) == (0, "failed") and "touch the file" in result["error"]
    path.touch()
    assert drain("--strict") == 0 and tokens(jobs / "results/a.jsonl") == [counted(1, 3)]


def test_a_job_that_always_times_out_does_not_hold_up_the_folder(jobs, drain, monkeypatch):
    monkeypatch.setattr("jaxllm.cli.batch._SERVER_PAUSE", 0)
    write(jobs / "a.jsonl", [ENDLESS])
    assert drain("--timeout=0.2", "--strict") == 1
    assert "3 tries in a row" in read(jobs / "results/a.jsonl")[0]["error"]


@pytest.mark.slow
def test_a_server_that_is_down_or_dies_is_waited_for(jobs, start, tiny_llama):
    port, results = free_port(), jobs / "results/a.jsonl"
    write(jobs / "a.jsonl", [*lengths(1), {"prompt": [5], "max_tokens": 500}])
    runner = start(f"--server=127.0.0.1:{port}", "--until-done", "--strict")
    until(lambda: "waiting for the server" in runner.log())
    assert phases(jobs) == []
    with counting_server(tiny_llama, f"--port={port}"):
        until(lambda: held_answers(jobs))
    until(lambda: phases(jobs) == ["free"])
    (finished,) = held_answers(jobs)
    with counting_server(tiny_llama, f"--port={port}"):
        assert runner.wait(120) == 0
    assert results.read_text().startswith(finished) and tokens(results) == [counted(1, 3), counted(1, 500)]


@pytest.mark.slow
def test_a_file_that_kills_its_server_is_set_aside(jobs, start, tiny_llama):
    port = free_port()
    write(jobs / "a.jsonl", [{"prompt": [FATAL_TOKEN]}])
    runner = start(f"--server=127.0.0.1:{port}", "--until-done")
    for _ in range(3):
        with counting_server(tiny_llama, f"--port={port}") as server:
            assert server.wait() != 0
    with counting_server(tiny_llama, f"--port={port}"):
        assert runner.wait(120) == 0
    assert "3 tries in a row" in read(jobs / "results/a.jsonl")[0]["error"]


def test_a_local_model(jobs, llm, monkeypatch):
    monkeypatch.setattr("jaxllm.cli.target.LLM", lambda: nullcontext(llm))
    write(jobs / "a.jsonl", [{"prompt": "Hello"}, {"messages": CHAT}])
    assert batch("--watch", jobs, "--until-done", "--temperature=0", *QUICK) == 0
    expected = llm.generate("Hello", max_tokens=3, temperature=0), llm.chat(CHAT, max_tokens=3, temperature=0)
    assert tokens(jobs / "results/a.jsonl") == [one.token_ids for one in expected]


@pytest.mark.slow
def test_launched_processes_are_separate_runners(jobs, llm, tiny_llama):
    names = [write(jobs / f"{n}.jsonl", [{"prompt": [5 + n]}]).name for n in range(4)]
    jaxllm = [sys.executable, "-m", "jaxllm"]
    runner = [*jaxllm, "batch", "--watch", jobs, "--until-done", f"--model={tiny_llama}", "--dtype=float32", *QUICK]
    command = [*jaxllm, "launch", "-n2", "--", *runner, "--temperature=0"]
    ended = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("on mesh 1x1"), ended.stderr.count("taking")) == (0, 2, 4)
    for n, name in enumerate(names):
        assert tokens(jobs / "results" / name) == [llm.generate([5 + n], max_tokens=3, temperature=0).token_ids]


def test_mistakes(jobs, parrot, capsys):
    job = write(jobs / "a.jsonl", lengths(1))
    for arguments, message in [
        (["--watch", jobs / "typo"], "is not one; create it"),
        (["--watch", job], "is not one"),
        (["--watch", jobs, jobs], "name a folder other than"),
        (["--watch", jobs, job], "cannot make the folder"),
        (["--watch", jobs, job, "out"], "takes the place of JOBS"),
        (["--watch", jobs, "--claim-timeout=0"], "claim_timeout must be"),
        (["--watch", jobs, f"--server={parrot.address}", "--api-key=wrong"], "key"),
        ([job, jobs / "out", "--until-done"], "--until-done has no effect without --watch"),
        ([job], "Missing argument 'RESULTS'"),
    ]:
        assert batch(*arguments) == 2 and message in capsys.readouterr().err
    assert phases(jobs) == []


def test_the_example(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["watch.py", str(tiny_llama)])
    files = runpy.run_path(str(ROOT / "examples/watch.py"))["FILES"]
    printed = [line.partition(" -> ")[0] for line in capsys.readouterr().out.splitlines()]
    assert sorted(printed) == sorted(f"{name}: {prompt!r}" for name in files for prompt in files[name])
