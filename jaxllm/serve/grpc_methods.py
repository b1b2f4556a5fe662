"""What each RPC of jaxllm.v1.Inference does."""

import time
from collections.abc import AsyncGenerator
from functools import partial

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire, wire_arrays
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.outputs import Chunk, Completion, merge_chunks, to_score
from jaxllm.serve import grpc_passes
from jaxllm.serve.call import Call, is_long
from jaxllm.serve.grpc_requests import for_the_template, read_embedding, read_generation
from jaxllm.serve.resources import LARGE_BYTES, check_tokenizable, weigh, weigh_embeddings
from jaxllm.serve.service import Service


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.Session = grpc_passes.Sessions().run

    async def Generate(self, call: Call, request: pb.GenerateRequest) -> pb.GenerateResponse:
        (completion,) = await call.completions(await _take(call, request))
        return await _pack(call, request, completion)

    async def GenerateStream(self, call: Call, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateResponse]:
        held, due = [], 0.0
        async for _, chunk in call.chunks(await _take(call, request)):
            held.append(chunk)
            if (now := time.monotonic()) >= due or chunk.finish_reason:
                yield await _pack(call, request, merge_chunks(held))
                held, due = [], now + request.reply_interval

    async def Score(self, call: Call, request: pb.ScoreRequest) -> pb.ScoreResponse:
        (completion,) = await call.completions(await _take(call, request))
        return await call.work(lambda: pb.ScoreResponse(request_id=call.id, **vars(to_score(completion))))

    async def Embed(self, call: Call, request: pb.EmbedRequest) -> pb.EmbedResponse:
        intake = call.engine.intake
        embedding = await call.work(partial(read_embedding, intake, request), chat=bool(request.messages))
        await call.hold(weigh_embeddings([embedding], intake)[1])
        (vector,) = await call.vectors([embedding])
        return pb.EmbedResponse(request_id=call.id, embedding=vector.tolist(), prompt_tokens=len(embedding.tokens))

    async def Tokenize(self, call: Call, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return await call.work(partial(_tokenize, call.engine.intake, request), chat=bool(request.messages))

    async def Detokenize(self, call: Call, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        intake = call.engine.intake
        return await call.work(lambda: pb.DetokenizeResponse(text=intake.detokenize(list(request.token_ids))))

    Forward = staticmethod(grpc_passes.forward)
    Backward = staticmethod(grpc_passes.backward)

    async def AddAdapter(self, call: Call, request: pb.AddAdapterRequest) -> pb.AddAdapterResponse:
        adapters, engine = self._service.adapters, call.engine
        adapters.check_allowed(arrays=bool(request.arrays))
        if bool(request.source) == bool(request.arrays):
            raise InvalidArgument("give either source or arrays", param="source")

        def add() -> None:
            arrays = {key: wire_arrays.unpack_tensor(one, f"{key:.200}") for key, one in request.arrays.items()}
            adapters.add(engine, request.name, request.source or arrays)

        await call.hold(2 * sum(len(tensor.data) for tensor in request.arrays.values()))
        await call.work(add, size=LARGE_BYTES)
        return pb.AddAdapterResponse()

    async def RemoveAdapter(self, call: Call, request: pb.RemoveAdapterRequest) -> pb.RemoveAdapterResponse:
        self._service.adapters.remove(call.engine, request.name)
        return pb.RemoveAdapterResponse()

    async def Status(self, call: Call, request: pb.StatusRequest) -> pb.StatusResponse:
        identity = pb.Identity(facts=self._service.identity) if request.identity else None
        return pb.StatusResponse(**self._service.status(), identity=identity)


async def _take(call: Call, request: pb.GenerateRequest | pb.ScoreRequest) -> list[Generation]:
    intake = call.engine.intake
    generations, size = await call.work(lambda: weigh([read_generation(intake, request)]), chat=bool(request.messages))
    await call.hold(size)
    return generations


async def _pack(call: Call, request: pb.GenerateRequest, output: Chunk | Completion) -> pb.GenerateResponse:
    pack = partial(wire.pack_output, output, call.id, len(request.resume.token_ids))
    return await call.work(pack) if is_long(output) else pack()


def _tokenize(intake: Intake, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    if request.messages and request.HasField("text"):
        raise InvalidArgument("the request has text and messages; give one of them", param="messages")
    check_tokenizable(request.ByteSize(), "messages" if request.messages else "text", intake)
    special = request.add_special_tokens or not request.HasField("add_special_tokens")
    text = wire.unpack_messages(request.messages) or request.text
    intake = intake.with_adapter(intake.adapters.find(wire.unpack_adapter(request)))
    return pb.TokenizeResponse(token_ids=intake.tokenize(text, special, *for_the_template(request)))
