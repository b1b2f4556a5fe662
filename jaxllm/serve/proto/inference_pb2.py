"""The messages of inference.proto, for users' own clients. They are generated in `api`, where `Client` needs them."""

from jaxllm.api.rpc.inference_pb2 import *  # noqa: F403
