"""The gRPC contract, as clients other than ours see it."""

import json
import shutil
import subprocess
from dataclasses import fields

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import jaxllm
from jaxllm.serve.proto import inference_pb2 as pb
from jaxllm.serve.proto.inference_pb2_grpc import InferenceStub


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield InferenceStub(channel)


def test_the_proto_has_every_sampling_option():
    assert [field.name for field in pb.Sampling.DESCRIPTOR.fields] == [field.name for field in fields(jaxllm.Sampling)]


def test_bad_requests_from_other_clients(server, stub):
    with grpc.insecure_channel(server.address) as channel:
        for call, request, message in [
            (stub.Generate, pb.GenerateRequest(prompt="a", token_ids=[3]), "prompt and token_ids"),
            (stub.Generate, pb.GenerateRequest(), "prompt is empty"),
            (stub.Generate, pb.GenerateRequest(prompt="a", sampling={"top_p": 2}), "top_p"),
            (stub.Generate, pb.GenerateRequest(prompt="a", template_kwargs_json="{"), "template_kwargs_json"),
            (stub.Generate, pb.GenerateRequest(prompt="a", resume={"token_ids": [331]}), "resume.token_ids"),
            (channel.unary_unary("/jaxllm.v1.Inference/Generate"), b"\xff\xff", "not a valid"),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                call(request)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert message in caught.value.details()


def test_a_whole_reply_goes_on_from_resumed_tokens(stub):
    asked = {"prompt": "Hello", "sampling": {"seed": 1, "max_tokens": 6, "ignore_eos": True}}
    whole = stub.Generate(pb.GenerateRequest(**asked))
    rest = stub.Generate(pb.GenerateRequest(**asked, resume={"token_ids": whole.token_ids[:2]}))
    assert (rest.token_ids, rest.resumed_tokens, rest.prompt_token_ids) == (whole.token_ids[2:], 2, [])
    assert rest.usage.completion_tokens == 6


def test_a_long_reply_interval_leaves_only_the_first_reply_and_the_last(stub):
    asked = {"prompt": "Hello", "sampling": {"seed": 1, "max_tokens": 60, "ignore_eos": True}}
    replies = list(stub.GenerateStream(pb.GenerateRequest(**asked, reply_interval=10**6)))
    assert len(replies) <= 2
    assert "".join(reply.text for reply in replies) == stub.Generate(pb.GenerateRequest(**asked)).text


def test_an_errors_code_and_param_are_in_the_trailing_metadata(stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Generate(pb.GenerateRequest(prompt="a", sampling={"top_p": 2}))
    assert {("jaxllm-code", "invalid"), ("jaxllm-param", "top_p")} <= set(caught.value.trailing_metadata())


def test_the_log_has_one_line_and_no_text(server, stub):
    with pytest.raises(grpc.RpcError):
        stub.Generate(pb.GenerateRequest(messages=[{"role": "SECRET", "content": "a"}]))
    reply = stub.Generate(pb.GenerateRequest(prompt="SECRET", sampling={"max_tokens": 2, "ignore_eos": True}))
    server.wait_for(f"request={reply.request_id} method=Generate outcome=ok .* completion_tokens=2")
    assert "".join(server.log).count(reply.request_id) == 1
    assert "SECRET" not in "".join(server.log)


def test_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"jaxllm.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
        assert database.FindFileContainingSymbol("jaxllm.v1.Inference").package == "jaxllm.v1"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_streams_with_no_proto_file(server, llm):
    request = json.dumps({"prompt": "Hello", "sampling": {"max_tokens": 5, "temperature": 0}})
    command = ["grpcurl", "-plaintext", "-d", request, server.address, "jaxllm.v1.Inference/GenerateStream"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    replies = json.loads("[" + output.replace("\n}\n{", "\n},{") + "]")
    tokens = [token for reply in replies for token in reply.get("token_ids") or reply["tokenIds"]]
    assert tokens == llm.generate("Hello", max_tokens=5, temperature=0).token_ids
