import json
import subprocess
import sys
from datetime import datetime

NOISY = """
import logging, multiprocessing, sys, threading, warnings
from jaxllm.cli.logs import log_as_json, log_as_text

log_as_text()
log_as_json()
import huggingface_hub.file_download

def fail(words):
    logging.getLogger("jaxllm.part").info(words)
    raise RuntimeError(words)

logging.getLogger("uvicorn.error").error('a\\n{"level": "%s"} \\udc80', "forged")
logging.getLogger("huggingface_hub.part").warning("once")
warnings.warn("beware")
print("printed", "words", file=sys.stderr)
for kind, words in ((multiprocessing.get_context("fork").Process, "child"), (threading.Thread, "thread")):
    (one := kind(target=fail, args=[words])).start()
    one.join()
fail("main")
"""


def log_of(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    return ended.returncode, [json.loads(line) for line in ended.stderr.splitlines()]


def test_all_that_python_writes_is_one_object_a_line():
    _, lines = log_of("-W", "ignore::DeprecationWarning", "-c", NOISY)
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert [(line["logger"], line["level"]) for line in lines] == [
        *[("uvicorn.error", "ERROR"), ("huggingface_hub.part", "WARNING"), ("py.warnings", "WARNING")],
        *[("stderr", "WARNING"), ("jaxllm.part", "INFO"), ("stderr", "ERROR")],
        *[("jaxllm.part", "INFO"), ("jaxllm", "CRITICAL")] * 2,
    ]
    forged, _, warned, printed, child, crash, _, thread, _, main = lines
    assert forged["message"] == 'a\n{"level": "forged"} \udc80'
    assert "beware" in warned["message"] and printed["message"] == "printed words"
    assert child["pid"] == crash["pid"] != main["pid"] and crash["message"].endswith("RuntimeError: child")
    assert thread["exception"].endswith("RuntimeError: thread") and main["exception"].endswith("RuntimeError: main")


def test_the_error_that_ends_a_worker():
    status, (line,) = log_of("-m", "jaxllm", "worker", "--log-format=json")
    assert (status, line["level"]) == (2, "ERROR") and "needs --join" in line["message"]
