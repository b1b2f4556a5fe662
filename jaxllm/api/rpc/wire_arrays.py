"""Arrays, and the requests that carry them, to protobuf messages and back."""

import math

import numpy as np

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.wire import unpack_adapter
from jaxllm.base.arrays import FLOATS, named_dtype
from jaxllm.base.declare import one_of, refuse
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.passes import Pass

_dtype = one_of("int32", "int64", *FLOATS)


def pack_tensor(array: np.ndarray) -> pb.Tensor:
    name = "int64" if array.dtype.kind in "iu" else array.dtype.type.__name__  # `dtype.name` is much slower
    return pb.Tensor(dtype=name, shape=array.shape, data=array.astype(named_dtype(name), copy=False).tobytes())


def unpack_tensor(tensor: pb.Tensor, name: str) -> np.ndarray:
    dtype, data = named_dtype(_dtype(f"{name}.dtype", tensor.dtype)), tensor.data
    if len(tensor.shape) not in (1, 2) or min(tensor.shape) < 1:
        raise refuse(f"{name}.shape", "[tokens] or [tokens, width]", list(tensor.shape[:8]))
    if len(data) != (size := math.prod(tensor.shape) * dtype.itemsize):
        raise InvalidArgument(
            f"{name}.data has {len(data)} bytes, but {dtype.name} {list(tensor.shape)} takes {size}; "
            "send its values row by row, little-endian",
            param=f"{name}.data",
        )
    return np.frombuffer(data, dtype).reshape(tensor.shape)


def pack_forward(one: Pass) -> pb.ForwardRequest:
    x, layers = pack_tensor(one.x), _pack_layers(one)
    return pb.ForwardRequest(x=x, layers=layers, all_layers=one.all_layers, head=one.head, adapter=one.adapter)


def pack_backward(one: Pass) -> pb.BackwardRequest:
    assert one.grad is not None
    x, grad = pack_tensor(one.x), pack_tensor(one.grad)
    return pb.BackwardRequest(x=x, layers=_pack_layers(one), grad=grad, adapter=one.adapter)


def unpack_forward(request: pb.ForwardRequest) -> Pass:
    if request.head and (request.all_layers or request.HasField("layers")):
        raise InvalidArgument("head runs no layers; leave out layers and all_layers", param="head")
    x = unpack_tensor(request.x, "x")
    return Pass(x, _layers(request), request.all_layers, request.head, adapter=unpack_adapter(request))


def unpack_backward(request: pb.BackwardRequest) -> Pass:
    x, grad = unpack_tensor(request.x, "x"), unpack_tensor(request.grad, "grad")
    return Pass(x, _layers(request), grad=grad, adapter=unpack_adapter(request))


def unpack_arrays(reply: pb.ForwardResponse | pb.BackwardResponse) -> list[np.ndarray]:
    tensors = reply.outputs if isinstance(reply, pb.ForwardResponse) else [reply.grad]
    return [unpack_tensor(tensor, "the reply").copy() for tensor in tensors]  # a copy, so that it can be edited


def _pack_layers(one: Pass) -> pb.LayerRange | None:
    return None if one.layers is None else pb.LayerRange(start=one.layers.start, stop=one.layers.stop)


def _layers(request: pb.ForwardRequest | pb.BackwardRequest) -> range | None:
    return range(request.layers.start, request.layers.stop) if request.HasField("layers") else None
