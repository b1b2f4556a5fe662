import re
from importlib.resources import files

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from jaxllm.serve.proto import inference_pb2, inference_pb2_grpc
from tests.released.record import KEY, RELEASED

PROTO = FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)


def short(type_name):
    return type_name.removeprefix(".jaxllm.v1.")


def method_line(method):
    sides = (method.client_streaming, method.input_type), (method.server_streaming, method.output_type)
    return " -> ".join("stream " * streams + short(name) for streams, name in sides)


def type_of(field, message):
    for nested in message.nested_type:
        if nested.options.map_entry and short(field.type_name) == f"{message.name}.{nested.name}":
            return f"map<{', '.join(type_of(part, nested) for part in nested.field)}>"
    name = short(field.type_name) or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional + name


def field_line(field, message):
    line = f"{type_of(field, message)} {field.name} = {field.number}"
    if field.HasField("oneof_index") and not field.proto3_optional:
        return f"oneof {message.oneof_decl[field.oneof_index].name}: {line}"
    return line


def test_service():
    (service,) = [service for service in PROTO.service if service.name == "Inference"]
    assert PROTO.package == "jaxllm.v1"
    assert RELEASED["rpcs"].items() <= {method.name: method_line(method) for method in service.method}.items()


@pytest.mark.parametrize("name", RELEASED["messages"])
def test_messages(name):
    (message,) = [message for message in PROTO.message_type if message.name == name]
    assert set(RELEASED["messages"][name]) <= {field_line(field, message) for field in message.field}
    assert hasattr(inference_pb2, name)


def test_the_package_ships_the_source():
    source = " ".join((files("jaxllm") / "serve/proto/inference.proto").read_text().split())
    assert "package jaxllm.v1;" in source and "service Inference {" in source
    assert [name for name in RELEASED["rpcs"] if not re.search(rf"rpc {name} ?\(", source)] == []
    for name, lines in RELEASED["messages"].items():
        body = source.split(f"message {name} {{")[1].split("} message ")[0]
        assert [line for line in lines if f"{line.rpartition(': ')[2]};" not in body] == []


def test_the_stub_reaches_a_server(keyed_server):
    with grpc.insecure_channel(keyed_server.address) as channel:
        stub, key = inference_pb2_grpc.InferenceStub(channel), [("authorization", f"Bearer {KEY}")]
        assert all(hasattr(stub, name) for name in RELEASED["rpcs"])
        assert stub.Status(inference_pb2.StatusRequest(), metadata=key, timeout=60).state == "serving"
        for metadata, code in [(key, grpc.StatusCode.INVALID_ARGUMENT), ([], grpc.StatusCode.UNAUTHENTICATED)]:
            with pytest.raises(grpc.RpcError) as refused:
                stub.Generate(inference_pb2.GenerateRequest(), metadata=metadata, timeout=60)
            assert refused.value.code() == code
