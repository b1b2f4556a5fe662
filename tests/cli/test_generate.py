import io
import sys
from contextlib import nullcontext

import pytest

from jaxllm.cli.main import main
from tests.serve.parrot_server import say


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode(errors="surrogateescape")), "utf-8"))
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def use_loaded(llm, monkeypatch):
    """Call it, and the commands use the model that is already loaded."""

    def use_loaded():
        for command in ("generate", "target"):
            monkeypatch.setattr(f"jaxllm.cli.{command}.LLM", lambda **options: nullcontext(llm))

    return use_loaded


def test_generate(run, tiny_llama, llm, use_loaded):
    flags = ("--model", tiny_llama, "--dtype", "float32", "--max-tokens", 9, "--seed", 0, "--logit-bias", '{"70": 3}')
    expected = llm.generate("Hello", max_tokens=9, seed=0, logit_bias={70: 3}).text + "\n"
    assert run("generate", "Hello", *flags)[:2] == (0, expected)
    use_loaded()
    assert run("generate", *flags, stdin="Hello")[:2] == (0, expected)


def test_stats_of_a_call_that_samples_nothing(run, tiny_llama):
    flags = ("--model", tiny_llama, "--mesh", "1x2", "--links", "native", "--max-tokens", 0, "--stats")
    status, _, table = run("generate", "Hello", *flags)
    assert status == 0 and " kB   of one token" in table


@pytest.mark.parametrize("links", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_stats_give_a_steps_traffic_to_its_first_token(run, tiny_llama, links):
    flags = ("--model", tiny_llama, "--mesh", "1x2", "--links", links, "--max-tokens", 20, "--stats")
    status, _, table = run("generate", "a" * 20, *flags, "--temperature", 0, "--logit-bias", '{"67": 100}')
    free = [line.split()[0] for line in table.splitlines() if line.endswith(" 0 B")]
    assert status == 0 and 5 < len(free) < 19 and not {"1", "2"} & set(free)


def test_chat_keeps_the_conversation(run, tiny_llama, llm):
    messages, expected = [{"role": "system", "content": "Be brief"}], ""
    for line in ("Hello", "Paris?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": llm.chat(messages, max_tokens=5, temperature=0).text})
        expected += messages[-1]["content"] + "\n"
    flags = (tiny_llama, "--dtype", "float32", "--max-tokens", 5, "--temperature", 0, "--system", "Be brief")
    assert run("chat", *flags, stdin="\ufeffHello\r\n\n/help\nParis?\n")[:2] == (0, expected)


def test_chat_with_a_server_keeps_reasoning_out_of_its_output(run, parrot):
    flags = ("--server", parrot.address, "--api-key", "key")
    status, output, log = run("chat", *flags, stdin=say("<think>Hm.</think>Yes."))
    assert (status, output) == (0, "Yes.\n") and "Hm." in log
    status, _, log = run("chat", "a/model", *flags)
    assert status and "has no effect with --server" in log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Hi", "--mesh", "two"), "STAGESxTENSOR"),
        (("Hi", "--model", "./no such folder"), "no such folder"),
        (("Hi", "--top-p", "2"), "top_p"),
        (("Hi", "--max-tokens", "many"), "--max-tokens"),
        (("Hi", "--logit-bias", "{"), "--logit-bias"),
        (("",), "empty"),
        (("org/model", "--prompt", "Hi"), "two prompts"),
    ],
    ids=str,
)
def test_bad_input_gets_one_message(run, arguments, message):
    status, output, errors = run("generate", *arguments)
    assert (status, output) == (2, "") and message in errors and "Traceback" not in errors


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_that_is_not_utf8(run, use_loaded, command):
    use_loaded()
    status, output, errors = run(command, stdin="caf\udce9\n")
    assert (status, output) == (2, "") and "not UTF-8" in errors


def test_output_in_a_narrow_locale(run, use_loaded, monkeypatch):
    use_loaded()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert run("generate", "é中\x1b[1m", "--echo", "--max-tokens", 0)[0] == 0
    assert sys.stdout.buffer.getvalue() == b"\xe9\\u4e2d\x1b[1m\n"
