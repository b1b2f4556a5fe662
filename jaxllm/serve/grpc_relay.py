"""A session as one hop of a chain."""

from functools import partial

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire
from jaxllm.api.rpc.outcomes import check_size
from jaxllm.base.declare import integer, real
from jaxllm.base.errors import InvalidArgument
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import Intake
from jaxllm.engine.outputs import merge_chunks
from jaxllm.engine.passes import Pass
from jaxllm.engine.relay import Turn
from jaxllm.engine.request import Pinned
from jaxllm.serve.call import Call, is_long
from jaxllm.serve.grpc_requests import read_embedding, read_generation
from jaxllm.serve.resources import is_small, weigh


class Ending:
    """The last hop's part: it answers with tokens or an embedding, in place of hidden states."""

    def __init__(self, intake: Intake, relay: pb.Relay) -> None:
        count = intake.config.num_hidden_layers
        if intake.held.stop < count:
            raise intake.not_held(f"the last hop of a chain needs layer {count - 1}")
        intake = intake.for_chain(relay.max_context or intake.max_context)
        self._whole: Generation | Embedding
        if relay.HasField("generate"):
            (self._whole,), _ = weigh([read_generation(intake, relay.generate)])
        else:
            self._whole = read_embedding(intake, relay.embed)
        self._resumed = len(relay.generate.resume.token_ids)
        self.prompt = self._whole.tokens[: len(self._whole.tokens) - self._resumed]

    async def feed(self, call: Call, one: Pass, pinned: Pinned, timeout: float | None) -> pb.SessionResponse:
        pinned.expected = len(self._whole.tokens)
        turn = await call.work(partial(Turn, self._whole, one, call.engine.intake, pinned), small=is_small(one.x))
        turn.timeout = timeout
        ((results,),) = [new[0] async for new in call.results([turn])]
        if not results:  # more of the prompt is to come
            return pb.SessionResponse()
        if isinstance(self._whole, Embedding):
            embed = pb.EmbedResponse(request_id=call.id, embedding=results[0].tolist(), prompt_tokens=len(self.prompt))
            return pb.SessionResponse(embed=embed)
        chunk = merge_chunks(results)
        if chunk.usage and chunk.timing:
            call.finished.append((chunk.usage, chunk.timing))
        pack = partial(wire.pack_output, chunk, call.id, self._resumed)
        return pb.SessionResponse(generate=await call.work(pack, small=not is_long(chunk)))


async def open_relay(call: Call, relay: pb.Relay, pinned: Pinned) -> Ending | None:
    if pinned.replayable or pinned.seen:
        raise InvalidArgument("relay belongs in a session's first request; open a new session", param="relay")
    if relay.HasField("generate") and relay.HasField("embed"):
        raise InvalidArgument("relay has generate and embed; give one of them", param="relay")
    ending, intake = None, call.engine.intake
    integer(0, intake.max_context)("relay.max_context", relay.max_context)
    if integer(0)("relay.length", relay.length):
        intake.check_length(relay.length, "the sequence")
    if relay.HasField("generate") or relay.HasField("embed"):
        check_size(size := relay.ByteSize())
        call.received(size)
        chat = bool(relay.generate.messages or relay.embed.messages)
        ending = await call.work(partial(Ending, intake, relay), chat=chat)
    pinned.patience = real(0, 1e9)("relay.patience", relay.patience)
    pinned.replayable, pinned.expected, pinned.priority = True, relay.length, relay.priority
    return ending
