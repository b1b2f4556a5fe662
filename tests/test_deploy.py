"""The files of deploy/, as far as they can be checked with no container engine, cluster or running systemd."""

import configparser
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import kubernetes_validate
import pytest
import yaml

from jaxllm.base.options import Options
from jaxllm.cli.flags import given
from jaxllm.cli.main import cli
from jaxllm.cluster.options import LeaderOptions, WorkerOptions
from jaxllm.serve.options import ServerOptions

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
DOCUMENTS = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
PARTS = {(one["kind"], one["metadata"]["name"]): one.get("spec") or one["data"] for one in DOCUMENTS}
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def parse(words, etc=None):
    """The flags of a command that finds /etc/jaxllm in `etc`."""
    name, *rest = (word.replace("/etc/jaxllm", str(etc)) for word in words)
    values = cli.get_command(click.Context(cli), name).make_context(name, rest).params
    for declared in (Options, ServerOptions, LeaderOptions) if name == "serve" else (WorkerOptions,):
        declared(**given(declared, values))
    return values


def pod(role):
    spec = PARTS["StatefulSet", f"jaxllm-{role}"]["template"]["spec"]
    return spec, spec["containers"][0]


def flags_of(role, folder):
    for name, text in PARTS["ConfigMap", "jaxllm"].items():
        (folder / name).write_text(text)
    return parse(pod(role)[1]["args"], folder)


def test_the_manifest_fits_its_schema():
    for document in DOCUMENTS:
        kubernetes_validate.validate(document, "1.32", strict=True)


def test_nothing_waits_for_a_standby_to_be_ready():
    leaders, (_, container) = PARTS["StatefulSet", "jaxllm-leader"], pod("leader")
    assert (leaders["podManagementPolicy"], leaders["updateStrategy"]["type"]) == ("Parallel", "OnDelete")
    names, clients = PARTS["Service", leaders["serviceName"]], PARTS["Service", "jaxllm"]
    assert names["clusterIP"] == "None" and names["publishNotReadyAddresses"]
    assert "publishNotReadyAddresses" not in clients
    assert names["selector"] == clients["selector"] == leaders["template"]["metadata"]["labels"]
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert paths == ["/livez", "/livez", "/readyz"]


@pytest.mark.parametrize("role", ["leader", "worker"])
def test_pods_fit_the_image(role):
    spec, container = pod(role)
    assert f"\nUSER {spec['securityContext']['runAsUser']}:" in DOCKERFILE
    cache = re.search(r"XDG_CACHE_HOME=(\S+)", DOCKERFILE)[1] + "/jaxllm"
    assert {cache, "/etc/jaxllm"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
    assert "JAXLLM_CLUSTER_TOKEN" in [one["name"] for one in container["env"] if "secretKeyRef" in one["valueFrom"]]


def test_the_leaders_command(tmp_path):
    flags, (spec, container) = flags_of("leader", tmp_path), pod("leader")
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": flags["port"], "http": flags["http_port"], "cluster": flags["cluster_port"]}
    assert flags["grace_period"] < spec["terminationGracePeriodSeconds"]


def test_the_workers_command(tmp_path):
    flags, leaders = flags_of("worker", tmp_path), PARTS["StatefulSet", "jaxllm-leader"]
    port = flags_of("leader", tmp_path)["cluster_port"]
    names = [f"jaxllm-leader-{index}.{leaders['serviceName']}:{port}" for index in range(leaders["replicas"])]
    assert flags["join"] == ",".join(names)
    assert flags["grace_period"] < pod("worker")[0]["terminationGracePeriodSeconds"]


def test_the_images_commands():
    program, *words = (
        word for line in re.findall(r"(?m)^(?:ENTRYPOINT|CMD) (.*)", DOCKERFILE) for word in json.loads(line)
    )
    assert program == "jaxllm" and parse(words)["host"] == "0.0.0.0"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(",".join(re.findall(r"EXTRAS=(\S+)", DOCKERFILE)).split(",")) <= set(project["optional-dependencies"])
    kept = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    assert project["readme"] in kept and all((ROOT / name).exists() for name in kept)
    check = re.search(r'RUN python -c "(.*)"', DOCKERFILE)[1]
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120, cwd=ROOT)


@pytest.mark.parametrize("role", ["server", "worker"])
def test_a_units_command(role):
    unit = configparser.ConfigParser()
    unit.read(DEPLOY / f"systemd/jaxllm-{role}.service")
    flags = parse(shlex.split(unit["Service"]["ExecStart"])[1:], DEPLOY / "systemd")
    assert flags["grace_period"] < unit["Service"].getint("TimeoutStopSec")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_units(tmp_path):
    for unit in DEPLOY.glob("systemd/*.service"):  # it wants the program to exist
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/jaxllm/bin/jaxllm", sys.executable))
    ended = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert ended.returncode == 0 and "jaxllm" not in ended.stdout + ended.stderr  # an unknown key only warns
