"""What a chain's servers can tell of a model on the hub, of which each has downloaded only its own layers."""

from jaxllm.base.options import Options
from jaxllm.runner.opening import open_model, open_tensors
from jaxllm.weights.source import Slice
from tests.chain.test_routes import differences, facts
from tests.weights.file_server import COMMIT, REPO


def test_commits_differ_and_nothing_is_downloaded_to_tell(server, tiny_llama):
    server.folders = {COMMIT: tiny_llama, "b" * 40: tiny_llama}
    opened = open_model(Options(REPO, layers="1:2"))
    tensors = open_tensors(opened)
    tensors.fetch([Slice(name, range(tensors.declared[name].shape[0])) for name in tensors.held])
    sent, own = server.bytes_sent(".safetensors"), opened.intake(None, 1).identity()
    assert server.bytes_sent(".safetensors") == sent
    assert [name for name in own if "weights" in name] == ["weights' checksum in layer 1"]
    assert not differences(own, facts(tiny_llama))
    assert differences(own, facts(REPO, revision="b" * 40, layers="2:4")) == ["revision on the hub"]
