"""The engine's request for a gRPC message that has a prompt."""

from dataclasses import replace

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc import wire
from jaxllm.api.rpc.options import seconds
from jaxllm.engine.embedding import Embedding
from jaxllm.engine.generation import Generation
from jaxllm.engine.intake import SCORING, Intake, TemplateKwargs
from jaxllm.text.tools import Tools


def read_generation(intake: Intake, request: pb.GenerateRequest | pb.ScoreRequest) -> Generation:
    if request.token_ids:
        intake.check_length(len(request.token_ids), "prompt")
    if isinstance(request, pb.ScoreRequest):
        return intake.generation(wire.unpack_prompt(request), replace(SCORING, adapter=wire.unpack_adapter(request)))
    seconds("reply_interval", request.reply_interval)
    sampling = wire.unpack_sampling(request.sampling)
    generation = intake.generation(wire.unpack_prompt(request), sampling, *for_the_template(request))
    if request.HasField("resume"):
        intake.resume(generation, request.resume.token_ids, request.resume.prompt_token_ids)
    return generation


def for_the_template(request: pb.GenerateRequest | pb.TokenizeRequest) -> tuple[TemplateKwargs, Tools | None]:
    tools = wire.unpack_tools(request.tools) if request.HasField("tools") else None
    return wire.unpack_json(request.template_kwargs_json, "template_kwargs_json"), tools


def read_embedding(intake: Intake, request: pb.EmbedRequest) -> Embedding:
    pooling = request.pooling if request.HasField("pooling") else None
    normalize = request.normalize or not request.HasField("normalize")
    return Embedding(intake, wire.unpack_prompt(request), pooling, normalize, adapter=wire.unpack_adapter(request))
