"""gRPC servers on threads of this process, which start at once around an engine that is already loaded."""

import asyncio
import threading

import jaxllm
from jaxllm.serve.grpc_server import GrpcServer
from jaxllm.serve.options import ServerOptions
from jaxllm.serve.service import Service


def load(model, layers, **options):
    """One size of step, so that it compiles once."""
    options = {"dtype": "float32", "max_step_tokens": 16, "kv_cache_tokens": 2048, "speculate": False} | options
    llm = jaxllm.LLM(model, layers=layers, **options)
    llm._runner._buckets = llm._runner._buckets[-1:]
    return llm


class ThreadServer:
    def __init__(self, llm, port=0, name="tiny", **options):
        self.llm, self.engine, self._loop = llm, llm._engine, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._wait(self._start(name, ServerOptions(port=port, **options)))
        self.address = self._server.address
        self.port = int(self.address.rpartition(":")[2])

    def stop(self):
        if self._thread.is_alive():
            self._wait(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def drain(self):
        self.service.refuse("the server is shutting down")

    def lose_sessions(self):
        """As a leader does whose mesh has changed."""
        self.engine.replace_runner(self.engine.runner)

    async def _start(self, name, options):
        self.service = Service(name, options, dict)
        self.service.engine, self.service.identity = self.engine, self.engine.intake.identity()
        self._server = GrpcServer(self.service, "127.0.0.1", options)
        await self._server.start()

    async def _stop(self):
        await self._server.stop(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def _wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)
