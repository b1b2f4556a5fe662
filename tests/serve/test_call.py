import asyncio
from types import SimpleNamespace

from jaxllm.engine.outputs import Chunk
from jaxllm.serve import call


def test_tokens_share_a_chunk_between_rounds_but_the_first_and_last_do_not_wait(monkeypatch):
    monkeypatch.setattr(call, "_PAUSE_PER_STREAM", 1e6)
    monkeypatch.setattr(call, "_LONGEST_PAUSE", 1e6)

    async def stream():
        request, received = SimpleNamespace(done=False), []
        chunks = call.Call(SimpleNamespace(submit=len), call.Waker(), None).chunks([request])

        async def read():
            received.extend([chunk.token_ids async for _, chunk in chunks])

        reader = asyncio.create_task(read())
        for token in range(5):
            await asyncio.sleep(0)
            request.done = token == 4
            request.sink(Chunk("", [token], []))
            for _ in range(10):  # turns of the loop, for the reader to take whatever it is woken for
                await asyncio.sleep(0)
        await reader
        return received

    assert asyncio.run(stream()) == [[0], [1], [2, 3, 4]]
