"""Requests that name an adapter, on servers that each hold some layers of it."""

from contextlib import ExitStack

import numpy as np
import pytest

import jaxllm
from jaxllm.api.hops import relay
from tests.chain.servers import load
from tests.chain.test_losses import through
from tests.weights.adapters import IDS, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


def test_a_chain_equals_peft_through_a_loss_and_mixes_no_versions(serve, join, tiny_llama, tmp_path, monkeypatch):
    logits = train(tiny_llama, tmp_path / "one", target_modules="all-linear")
    train(tiny_llama, tmp_path / "other", target_modules=["up_proj"])
    with ExitStack() as stack:
        parts = [stack.enter_context(load(tiny_llama, own, max_adapters=1)) for own in ("0:2", "2:4", "0:4")]
        first, last, whole = (serve(llm, allow_adapters_from=[str(tmp_path)]) for llm in parts)
        chain, route = join(first, last, whole), [first.address, last.address]
        chain.add_adapter("a", "one")
        assert chain.adapters == ["a"]
        np.testing.assert_allclose(chain.logits(IDS, adapter="a", route=route), logits, atol=1e-4)
        x = chain.embed(IDS)
        for call in (
            lambda model, **route: model.backward(x, np.ones_like(x), adapter="a", **route),
            lambda model, **route: model.embeddings(IDS, adapter="a", **route),
            lambda model, **route: model.score(IDS, adapter="a", **route).logprobs,
        ):
            np.testing.assert_allclose(call(chain, route=route), call(parts[2]), rtol=1e-3, atol=1e-3)

        parts[1].add_adapter("a", tmp_path / "other")
        with pytest.raises(jaxllm.InvalidArgument, match=r"'a' has the checksum \w+ here, not"):
            join(first, last).generate(IDS, adapter="a")
        with pytest.raises(jaxllm.InvalidArgument, match="there is no adapter 'b'"):
            chain.generate(IDS, adapter="b", route=route)
        chain.add_adapter("a", "one")
        stream = join(first, last).stream(IDS, adapter="a")
        prompt = relay.Relay.prompt

        def replacing_it(self):  # once the last hop has its own, and before the first has
            return prompt(self), parts[0].add_adapter("a", tmp_path / "other")

        with monkeypatch.context() as patch, pytest.raises(jaxllm.InvalidArgument, match="it was replaced"):
            patch.setattr(relay.Relay, "prompt", lambda self: replacing_it(self)[0])
            next(stream)
        chain.add_adapter("a", "one")
        expected = through(parts[2].stream(IDS, adapter="a", **GREEDY))
        assert through(chain.stream(IDS, adapter="a", route=route, **GREEDY), last.stop) == expected
        assert expected != through(parts[2].stream(IDS, **GREEDY))
