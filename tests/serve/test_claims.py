"""The claims of `batch --watch`, under every death and many orders of events. stepped_runners.py has the checks."""

import json
import os
import subprocess
import sys

import pytest

from jaxllm.serve.batch.claims import Claim
from tests.serve.servers import ROOT

slow = pytest.mark.slow


def simulate(folder, *arguments):
    command = [sys.executable, "-m", "tests.serve.stepped_runners", folder, *map(str, arguments)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0 and "cannot answer" not in ended.stderr, ended.stderr[-3000:]
    return json.loads(ended.stdout)


@pytest.mark.parametrize(
    ("fate", "takes_over"),
    [
        ("killed", 0),
        ("frozen", 1),
        *(pytest.param(*case, marks=slow) for case in [("killed", 1), ("frozen", 0)]),
        *(pytest.param("interrupted", takes_over, marks=slow) for takes_over in (0, 1)),
    ],
)
def test_a_runner_may_stop_at_every_point(tmp_path, fate, takes_over):
    seen = simulate(tmp_path, fate, takes_over)
    assert seen[fate] > 30 and (fate != "frozen" or seen["answers after a takeover"])


@pytest.mark.parametrize("seeds", [(0, 12), pytest.param((12, 300), marks=slow)])
def test_runners_that_race_freeze_and_die_while_files_change(tmp_path, seeds):
    seen = simulate(tmp_path, "random", *seeds)
    assert seen["seeds"] == len(range(*seeds)) and seen["answers after a takeover"] and seen["killed before os.rename"]


def test_results_reach_the_disk_before_their_name_does(tmp_path, monkeypatch):
    claim, results, synced = Claim(tmp_path / "a.jsonl"), tmp_path / "a.jsonl", []
    claim.take(None, "1", 600)
    claim.begin([b"{}\n"])
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, results.exists())))
    claim.finish(0)
    claim.release()
    assert synced[0] == (results.stat().st_ino, False) and synced[-1] == (tmp_path.stat().st_ino, True)


def test_a_rename_that_worked_though_it_reported_a_failure_keeps_the_claim(tmp_path, monkeypatch):
    """As on NFS, when a reply is lost."""
    claim, rename = Claim(tmp_path / "a.jsonl"), os.rename
    claim.take(None, "1", 600)
    monkeypatch.setattr(os, "rename", lambda *paths: rename(*paths) or rename(*paths))
    claim.begin([b"{}\n"])
    claim.finish(0)
    claim.release()
    assert (tmp_path / "a.jsonl").read_text() == "{}\n"
