"""What each route that takes a POST does."""

from functools import partial

from jaxllm.base.request_json import parse_object
from jaxllm.engine.embedding import Embedding
from jaxllm.serve.call import is_long
from jaxllm.serve.dialects.adapters import LoadBody, UnloadBody
from jaxllm.serve.dialects.anthropic_request import MessagesBody
from jaxllm.serve.dialects.dialect import Answering, AskingBody, read_body, read_request
from jaxllm.serve.dialects.embeddings import EmbeddingsBody
from jaxllm.serve.dialects.openai_request import ChatBody, CompletionBody
from jaxllm.serve.dialects.responses_request import ResponsesBody
from jaxllm.serve.dialects.tokens import CountTokensBody, DetokenizeBody, TokenizeBody
from jaxllm.serve.dialects.writing import pieces
from jaxllm.serve.http_exchange import Exchange, Handler
from jaxllm.serve.resources import LARGE_BYTES, check_tokenizable, weigh_embeddings


async def _generate(kind: type[AskingBody], exchange: Exchange) -> None:
    call, intake = exchange.call, exchange.call.engine.intake
    body, generations, size = await call.work(
        partial(read_request, exchange.take_body(), kind, exchange.model, intake), chat=kind is not CompletionBody
    )
    await call.hold(size)
    tokenizer = intake.with_adapter(generations[0].adapter).tokenizer
    reply = body.reply(Answering(call.id, body.adapter or exchange.model, generations, tokenizer))
    if not body.stream:
        return await exchange.send_json(await call.work(partial(reply.whole, await call.completions(generations))))
    exchange.last_words = reply.failure
    async for index, chunk in call.chunks(generations):
        write = partial(reply.event, index, chunk)
        await exchange.send_events(await call.work(write) if is_long(chunk) else write())
    await exchange.send_events(reply.end(), last=True)


async def _embed(exchange: Exchange) -> None:
    call, intake = exchange.call, exchange.call.engine.intake

    def read() -> tuple[EmbeddingsBody, list[Embedding], int]:
        body = read_body(exchange.take_body(), EmbeddingsBody, exchange.model, intake)
        return body, *weigh_embeddings(body.embeddings(intake), intake)

    body, embeddings, size = await call.work(read)
    await call.hold(size)
    vectors, tokens = await call.vectors(embeddings), sum(len(one.tokens) for one in embeddings)
    await exchange.send_json(await call.work(partial(body.reply, vectors, tokens, body.adapter or exchange.model)))


async def _tokens(kind: type[TokenizeBody | DetokenizeBody | CountTokensBody], exchange: Exchange) -> None:
    call, intake = exchange.call, exchange.call.engine.intake

    def answer() -> bytes:
        check_tokenizable(len(data := exchange.take_body()), "the body", intake)
        body = read_body(data, kind, exchange.model, intake)
        return b"".join(pieces(body.answer(intake.with_adapter(intake.adapters.find(body.adapter)))))

    reply = await call.work(answer, chat=kind is not DetokenizeBody)
    await call.hold(len(reply))
    await exchange.send_json(reply)


async def _change_adapter(kind: type[UnloadBody], exchange: Exchange) -> None:
    adapters, engine = exchange.adapters, exchange.call.engine

    def change() -> bytes:
        body = kind.read(parse_object(exchange.take_body(), "the body"))
        if adding := isinstance(body, LoadBody):
            adapters.add(engine, body.lora_name, body.lora_path)
        else:
            adapters.remove(engine, body.lora_name)
        return b"".join(pieces({"id": body.lora_name, "object": "model", "deleted": not adding}))

    adapters.check_allowed()
    await exchange.send_json(await exchange.call.work(change, size=LARGE_BYTES))


ASKING: dict[str, type[AskingBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
HANDLERS: dict[str, Handler] = {
    **{path: partial(_generate, kind) for path, kind in ASKING.items()},
    "/v1/messages/count_tokens": partial(_tokens, CountTokensBody),
    "/v1/embeddings": _embed,
    "/v1/load_lora_adapter": partial(_change_adapter, LoadBody),
    "/v1/unload_lora_adapter": partial(_change_adapter, UnloadBody),
    "/tokenize": partial(_tokens, TokenizeBody),
    "/detokenize": partial(_tokens, DetokenizeBody),
}
