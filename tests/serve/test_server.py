import datetime
import os
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import jaxllm
from benchmarks.server import Server
from jaxllm.cli.main import main
from tests.serve.counting_server import FATAL_TOKEN, counted
from tests.serve.servers import ENDLESS, ROOT, counting_server, health


def test_loading_serving_and_draining(tiny_llama, tmp_path):
    (gate := tmp_path / "gate").touch()
    with counting_server(tiny_llama, "--grace-period=500", LOAD_WHILE_EXISTS=gate) as server:
        client = jaxllm.Client(server.address)
        assert health(server) == ("NOT_SERVING", 503, "loading")
        with pytest.raises(jaxllm.Unavailable, match="loading"):
            client.generate([5])
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=60).status_code == 503
        gate.unlink()
        assert health(server.ready()) == ("SERVING", 200, "serving")

        endless, finite = client.stream([5], **ENDLESS), client.stream([5], max_tokens=200)
        _, first = next(endless), next(finite)
        server.process.terminate()
        server.wait_for("draining")
        assert health(server) == ("NOT_SERVING", 503, "draining")
        with pytest.raises(jaxllm.Unavailable, match="shutting down"):
            client.generate([5])
        assert [token for chunk in (first, *finite) for token in chunk.token_ids] == counted(1, 200)
        endless.close()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("flag", "end", "message", "status"),
    [
        ("--grace-period=0.1", signal.SIGTERM, "shutting down", 0),
        ("--grace-period=500", signal.SIGINT, "shutting down", 130),
        ("--grace-period=500", None, "the device caught fire", 1),
    ],
)
def test_streams_that_are_cut_short_say_why(tiny_llama, flag, end, message, status):
    with counting_server(tiny_llama, flag) as server, jaxllm.Client(server.ready().address) as client:
        body = {"prompt": [5], "max_tokens": 400_000, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as reply:
            chunks = client.stream([5], **ENDLESS)
            next(chunks)
            if end:
                server.process.send_signal(end)
            else:
                with pytest.raises(jaxllm.Unavailable, match=message):
                    client.generate([FATAL_TOKEN])
            with pytest.raises(jaxllm.Unavailable, match=message):
                list(chunks)
            last = reply.read().decode().split("\n\n")[-2]
        assert last.startswith('data: {"error":') and message in last
        assert server.wait() == status
        assert "Traceback" not in "".join(server.log) if end else message in server.log[-1]


def test_ctrl_c_during_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(120)
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "500"}
        with Server("org/model", "--no-http", env=env) as server, hub.accept()[0]:
            assert server.url is None
            server.process.send_signal(signal.SIGINT)
            assert server.wait() == 130
            assert "Traceback" not in "".join(server.log)


def write_certificate(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    return folder / "cert.pem", folder / "key.pem"


def test_tls_and_the_api_key(tiny_llama, tmp_path, capsys):
    cert, key = write_certificate(tmp_path)
    with counting_server(tiny_llama, "--tls-cert", cert, "--tls-key", key, JAXLLM_API_KEY="sesame\n") as server:
        address, url = (text.replace("127.0.0.1", "localhost") for text in (server.ready().address, server.url))
        assert jaxllm.Client(address, "sesame", ca_file=cert).generate([5], max_tokens=2).token_ids == counted(1, 2)
        for api_key, message in ((None, "missing"), ("sesam", "wrong")):
            with pytest.raises(jaxllm.InvalidArgument, match=f"API key is {message}"):
                next(jaxllm.Client(address, api_key, ca_file=cert).stream([5]))
        for tls in (False, True):  # no TLS, and a certificate that is not trusted
            with pytest.raises(jaxllm.Unavailable):
                jaxllm.Client(address, "sesame", tls=tls).tokenize("a")

        (jobs := tmp_path / "jobs").write_text('{"prompt": "a"}')
        for api_key, status, results in (("x", "2", 0), ("sesame", "0", 1)):  # a wrong key fails the run, and no job
            with pytest.raises(SystemExit, match=status):
                main(
                    [
                        "batch",
                        str(jobs),
                        f"{jobs}.out",
                        "--server",
                        address,
                        f"--ca-file={cert}",
                        f"--api-key={api_key}",
                        "--max-tokens=1",
                    ]
                )
            assert len((tmp_path / "jobs.out").read_text().splitlines()) == results
        assert "key is wrong" in capsys.readouterr().err

        with httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=cert), timeout=60) as http:
            for header, status in ((b"Bearer sesame", 200), (b"Bearer s\xe9same", 401), (b"sesame", 401), (b"", 401)):
                headers = {b"authorization": header}
                assert http.get("/v1/models", headers=headers).status_code == status
                assert http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code == status
            assert http.get("/health").status_code == 200
        assert "sesame" not in "".join(server.log)


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use(tiny_llama, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "jaxllm.serve", tiny_llama, "--port=0", "--http-port=0", flag, port]
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert f"port {port}: Address already in use; choose another {flag}" in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tls-cert", __file__], "both --tls-cert and --tls-key"),
        (["--tls-cert", __file__, "--tls-key", __file__], "must be a PEM certificate"),
        (["--port=70000"], "port must be"),
        (["--api-key="], "api_key must be"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--port=0", "--http-port=0", *flags])
    assert message in capsys.readouterr().err


def test_the_demo_stops_when_the_model_is_missing(tmp_path):
    command = [sys.executable, "examples/demo.py", tmp_path / "absent"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert run.returncode == 1
    assert "absent" in run.stderr.splitlines()[-2] and "Traceback" not in run.stderr


def test_the_demo(tiny_llama):
    command = [sys.executable, "examples/demo.py", tiny_llama, "--max-running=1", "--max-step-tokens=16"]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert " tokens in " in run.stdout.splitlines()[-1]
