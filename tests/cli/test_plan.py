import json

import pytest

from jaxllm.cli.main import main
from tests.configs import BLOOM_176B, LLAMA_3_70B


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a folder that holds nothing but a config."""

    def run(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(SystemExit) as caught:
            main(["plan", "--model", str(tmp_path), *flags.split()])
        return caught.value.code, *capsys.readouterr()

    return run


def test_the_table_has_every_mesh_and_a_recommendation(plan):
    status, out, _ = plan(LLAMA_3_70B, "--devices 8 --memory 24GB")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line[1:2] == "x"}
    assert (status, list(rows)) == (0, ["1x8", "2x4", "4x2", "8x1"])
    assert rows["1x8"][:6] == ["0-7", "80", "17.6", "GB", "0", "B"]
    assert "Recommended: --mesh 1x8\n" in out


@pytest.mark.parametrize("declared", [{}, {"torch_dtype": None}, {"dtype": "auto"}])
def test_a_config_that_names_no_dtype_is_taken_as_16_bits(plan, declared):
    status, out, _ = plan(BLOOM_176B | declared, "--devices 8 --memory 80GB")
    assert status == 0 and "16-bit weights assumed" in out and " 44.1 GB " in out


def test_a_draft_model_takes_room_on_the_first_device(plan, tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "config.json").write_text(json.dumps(LLAMA_3_70B | {"num_hidden_layers": 1}))
    flags = "--devices 8 --memory 32GB --mesh 1x8"
    reports = [
        json.loads(plan(LLAMA_3_70B, f"{flags} --json {more}")[1]) for more in ("", f"--draft-model {tmp_path}/small")
    ]
    alone, drafting = ([device["kv_tokens"] for device in report["meshes"][0]["devices"]] for report in reports)
    assert drafting[1:] == alone[1:]
    assert (alone[0] - drafting[0]) * 40_960 == pytest.approx(2.957e9 * 8.5 / 8, rel=0.01)  # its weights, in int8


def test_latency_and_bandwidth_decide_the_split(plan):
    hosts = "--platform cpu --devices 4 --memory 64GB --quantize int8"
    assert "Recommended: --mesh 4x1" in (out := plan(LLAMA_3_70B, hosts)[1]) and "Predicted" not in out
    out = plan(LLAMA_3_70B, f"{hosts} --latency 50us --bandwidth 10Gbit")[1]
    assert "Recommended: --mesh 1x4" in out and "links of 0.05 ms each way and 1.25 GB/s" in out
    report = json.loads(plan(LLAMA_3_70B, f"{hosts} --latency 0.1s --bandwidth 12MB/s --gflops 400 --json")[1])
    rates = {mesh["mesh"]: mesh["tokens_per_second"] for mesh in report["meshes"]}
    assert report["recommended"] == "4x1" and rates["4x1"]["16"] > rates["4x1"]["1"] > rates["1x4"]["1"]


def replica_rows(out):
    table = out.partition("\nreplicas ")[2].partition("\n\n")[0]
    return {int(line.split()[0]): line.split()[1:] for line in table.splitlines()[1:]}


def test_replicas_are_compared_with_splits(plan):
    flags = "--platform cpu --devices 4 --memory 32GB --quantize int4"  # 41 GB of weights need two hosts
    out, report = plan(LLAMA_3_70B, flags)[1], json.loads(plan(LLAMA_3_70B, f"{flags} --json")[1])["replicas"]
    rows, (_, two, four) = replica_rows(out), report["choices"]
    assert list(rows) == [1, 2, 4] and rows[2][-2:] == ["--replicas", "auto"] and rows[4][-3:] == ["does", "not", "fit"]
    assert "64 streams" in out and (report["streams"], report["auto"]) == (64, 2)
    assert [(mesh["hosts"], mesh["mesh"]) for mesh in two["meshes"]] == [([0, 2], "1x2"), ([1, 3], "1x2")]
    figures = two["meshes"][0]["kv_tokens"], 1000 * two["seconds_per_token"], two["tokens_per_second"]
    assert [float(cell.replace(",", "")) for cell in rows[2][1:4]] == pytest.approx(figures, abs=0.05)
    assert (four["fits"], four["meshes"], four["seconds_per_token"], four["tokens_per_second"]) == (0, [], None, None)
    assert "Best for latency: serve --replicas 1 --mesh 1x4. For throughput: serve --replicas 2 --mesh 1x2\n" in out
    assert (report["best_for_latency"], report["best_for_throughput"]) == (1, 2)
    assert replica_rows(plan(LLAMA_3_70B, f"{flags} --latency 0.1ms --bandwidth 1Gbit")[1]) == rows  # the defaults
    slow = plan(LLAMA_3_70B, f"{flags} --latency 0.5s --bandwidth 10Mbit")[1]
    assert "Best for latency and for throughput: serve --replicas 2 --mesh 2x1\n" in slow


def test_unlike_replicas_are_given_no_mesh_flag(plan):
    out = plan(LLAMA_3_70B, "--devices 12 --memory 80GB")[1]
    assert replica_rows(out)[2][:3] == ["1x8", "or", "1x4"] and "throughput: serve --replicas 2\n" in out


@pytest.mark.parametrize("flags", ["--devices 8 --memory 80GB", "--devices 2 --memory 16GB --platform cpu"])
def test_one_host_or_too_little_memory_has_no_replicas(plan, flags):
    assert not replica_rows(plan(LLAMA_3_70B, flags)[1])
    assert json.loads(plan(LLAMA_3_70B, f"{flags} --json")[1])["replicas"] is None


@pytest.mark.parametrize("rate", ["10Gbit", "10GBit/s", "10gbps", "10Gb/s", "1.25GB", "1250MB/s"])
def test_a_bandwidth_is_in_bits_or_bytes(plan, rate):
    assert "each way and 1.25 GB/s" in plan(LLAMA_3_70B, f"--memory 1TB --bandwidth {rate}")[1]


@pytest.mark.parametrize(
    "flag",
    ["--latency 1", "--latency -1ms", "--bandwidth 10", "--bandwidth 0Gbit", "--read-speed 20gb", "--gflops nan"],
)
def test_a_link_needs_its_units(plan, flag):
    status, _, errors = plan(LLAMA_3_70B, f"--memory 1TB {flag}")
    assert status == 2 and f"{flag.split()[0]} must be a" in errors


def test_a_list_of_sizes_as_json(plan):
    status, out, _ = plan(LLAMA_3_70B, "--platform cpu --quantize int4 --memory 48GB,12GiB --json")
    report = json.loads(out)
    (best,) = (mesh for mesh in report["meshes"] if mesh["mesh"] == report["recommended"])
    large, small = best["devices"]
    assert (status, best["mesh"], large["layers"] + small["layers"]) == (0, "2x1", list(range(80)))
    assert small["weights"] < 12 << 30 < large["weights"] < 48e9


def test_layers_with_far_more_room_are_named(plan):
    flags = "--platform cpu --memory 64GB,32GB,16GB --quantize int4"
    assert plan(LLAMA_3_70B, flags)[1].splitlines()[-3:] == [
        "Recommended: --mesh 3x1 --stage-layers 27,27,26",
        "It has room for 6,944 tokens of KV cache.",
        "--stage-layers 32,32,16 has room for 42,576, but its slowest stage takes 18% longer.",
    ]
    named, asked = (json.loads(plan(LLAMA_3_70B, f"{flags} --json {x}")[1]) for x in ("", "--stage-layers 32,32,16"))
    assert asked["meshes"] == [named["roomier"]] and asked["roomier"] is None
    assert "--stage-layers 32,32,16\n" in plan(LLAMA_3_70B, f"{flags} --kv-cache-tokens 42576")[1]
    assert plan(LLAMA_3_70B, "--platform cpu --memory 64GB,64GB --quantize int4")[1].count("has room") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 2 --memory 16GB", "fits on no mesh of 2 devices"),
        ("--devices 2 --memory 16", "a size with its unit"),
        ("--devices 3 --memory 16GB,8GB", "2 sizes for 3 devices"),
        ("--devices 4 --memory 80GB --mesh 2x4", "needs 8 devices"),
    ],
)
def test_errors(plan, flags, message):
    status, _, err = plan(LLAMA_3_70B, flags)
    assert status == 2 and message in err
