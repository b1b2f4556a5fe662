import pytest

from jaxllm.models.layers import LayerNorm


@pytest.mark.parametrize(("name", "place"), [("ln_f", "layers"), ("h.{}.ln_1", "last")])
def test_a_name_must_agree_with_its_place(name, place):
    """A final norm that was declared for each layer would still give the right logits."""
    with pytest.raises(ValueError, match="needs either"):
        LayerNorm(name, 1e-5, place=place)
