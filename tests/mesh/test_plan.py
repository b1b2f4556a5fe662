import itertools

import pytest

from jaxllm import InvalidArgument
from jaxllm.base.mesh_shape import MeshShape, parse_mesh
from jaxllm.mesh.plan import Dimensions, plan_shards
from jaxllm.models.registry import build_model
from tests.configs import LLAMA_3_8B, config_of

SMOLLM = LLAMA_3_8B | {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152, "num_hidden_layers": 30}
SMOLLM |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def smollm():
    return build_model(config_of(SMOLLM)).dimensions()


def test_every_head_is_held_once_beside_the_kv_head_that_it_needs():
    for kv_heads, group, devices in itertools.product((1, 2, 3, 8, 12), (1, 2, 3, 7), range(1, 18)):
        model = Dimensions(
            {"heads": kv_heads * group, "kv_heads": kv_heads, "head_dim": 1, "mlp": 1536, "vocab": 32001}, 1, 1
        )
        splits = plan_shards(model, MeshShape(1, devices)).splits
        for axis in ("heads", "mlp", "vocab"):
            assert [i for own in splits[axis].ranges for i in own] == list(range(splits[axis].size))
            assert max(map(len, splits[axis].ranges)) == splits[axis].width
        assert splits["mlp"].aligned and splits["vocab"].aligned
        local_group, left_over = divmod(splits["heads"].width, splits["kv_heads"].width)
        assert not left_over
        for heads, kv in zip(splits["heads"].ranges, splits["kv_heads"].ranges, strict=True):
            assert [kv[i // local_group] for i in range(len(heads))] == [head // group for head in heads]


def test_the_default_split_counts_the_head_and_leaves_no_stage_empty():
    assert plan_shards(smollm(), MeshShape(2, 1)).layers == (range(19), range(19, 30))  # the head is 8 layers' work
    assert all(len(layers) == 1 for layers in plan_shards(smollm(), MeshShape(30, 1)).layers)


@pytest.mark.parametrize(
    ("stages", "counts", "message"), [(31, None, "30 layers"), (2, [20, 9], "20,9"), (2, [30], "2 stages")]
)
def test_impossible_splits_are_refused(stages, counts, message):
    with pytest.raises(InvalidArgument, match=message):
        plan_shards(smollm(), MeshShape(stages, 1), counts)


def test_mesh_spellings():
    assert {parse_mesh(text) for text in ("2x4", "2X4", " 2 x 4 ", "2×4")} == {MeshShape(2, 4)}
    for wrong in ("2", "0x4", "2x", "2x4x1", "-1x2", "", (2, 4)):
        with pytest.raises(InvalidArgument, match="STAGESxTENSOR"):
            parse_mesh(wrong)


@pytest.mark.parametrize(
    ("experts", "size", "devices", "spans_hosts", "rules", "divided"),
    [
        (128, 768, 3, True, {}, ["experts"]),
        (128, 768, 8, False, {}, ["expert_mlp"]),
        (128, 768, 16, False, {}, ["experts"]),  # slices of 64 would leave four devices empty
        (8, 14336, 6, True, {}, ["expert_mlp"]),
        (8, 14336, 6, True, {"expert_mlp": None}, ["experts"]),
        (8, 14336, 4, True, {"experts": None}, ["expert_mlp"]),
        (8, 14336, 4, True, {"experts": None, "expert_mlp": None}, []),
    ],
)
def test_how_experts_are_divided(experts, size, devices, spans_hosts, rules, divided):
    model = Dimensions({**smollm().sizes, "experts": experts, "expert_mlp": size}, 1, 0)
    splits = plan_shards(model, MeshShape(1, devices), None, rules.items(), spans_hosts).splits
    assert [axis for axis in ("experts", "expert_mlp") if splits[axis].width < splits[axis].size] == divided
    for axis in divided:
        assert [index for own in splits[axis].ranges for index in own] == list(range(splits[axis].size))
