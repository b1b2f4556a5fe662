"""Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from jaxllm.engine.outputs import Timing, Usage

_SECONDS = (*(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)), 1000)

# By field of the engine's Load.
_LOAD = {
    "running": (GaugeMetricFamily, "requests_running", "Requests that are being computed."),
    "waiting": (GaugeMetricFamily, "requests_waiting", "Requests in the queue."),
    "kv_tokens": (GaugeMetricFamily, "kv_cache_tokens", "Size of the KV pool."),
    "kv_tokens_used": (GaugeMetricFamily, "kv_cache_used_tokens", "The part that requests hold."),
    "kv_tokens_cached": (GaugeMetricFamily, "kv_cache_cached_tokens", "The part that the prefix cache can reuse."),
    "steps": (CounterMetricFamily, "steps", "Steps of the model."),
    "preemptions": (CounterMetricFamily, "preemptions", "Times that a request gave up its pages."),
    "prompt_tokens": (CounterMetricFamily, "prompt_tokens", "Tokens in the prompts that have started."),
    "cached_tokens": (CounterMetricFamily, "cached_tokens", "Prompt tokens that came from the prefix cache."),
}
# By field of a Usage.
_USAGE = {
    "completion_tokens": "Tokens in finished completions.",
    "draft_tokens": "Guessed tokens that the model checked for them.",
    "accepted_tokens": "Guessed tokens that were right.",
}
# By field of a Worker message.
_WORKER = {
    "layer_count": ("layers", "Layers that a worker holds."),
    "memory_bytes": ("memory_bytes", "A worker's memory."),
    "step_seconds": ("step_seconds", "A worker's time for a step."),
}
# By field of a Replica message. Each also has the figures of its Load.
_REPLICA = {
    "meshes": (CounterMetricFamily, "meshes", "Meshes that a replica has formed."),
    "recoveries": (CounterMetricFamily, "recoveries", "Those that followed the loss of the one before."),
    "paused_seconds": (CounterMetricFamily, "paused_seconds", "Time without a mesh, after a loss."),
    "last_pause_seconds": (GaugeMetricFamily, "last_pause_seconds", "From the last loss to the mesh that followed."),
    "moved_requests": (CounterMetricFamily, "moved_requests", "Requests that it passed on to another mesh's engine."),
    "rehearsed": (GaugeMetricFamily, "rehearsed", "1 once the meshes that would follow a loss are prepared."),
    "serving": (GaugeMetricFamily, "serving", "1 while it has a mesh."),
    "generated_tokens": (CounterMetricFamily, "generated_tokens", "Tokens that it has generated."),
    **_LOAD,
}


class Metrics(Collector):
    """Counts finished calls, and reads the rest from `status` when it is scraped."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter("jaxllm_requests", "Requests that ended.", ["method", "outcome"], registry=registry)
        self._tokens = {name: Counter(f"jaxllm_{name}", text, registry=registry) for name, text in _USAGE.items()}
        self._duration = self._histogram("request", "From a request's arrival to its end.", "method")
        self._queued = self._histogram("queue", "Time in the queue.")
        self._first_token = self._histogram("time_to_first_token", "From entering the queue to the first token.")
        self._per_token = self._histogram("time_per_token", "A completion's mean time for each later token.")

    def record(self, method: str, outcome: str, seconds: float, finished: Iterable[tuple[Usage, Timing]]) -> None:
        self._requests.labels(method, outcome).inc()
        self._duration.labels(method).observe(seconds)
        for usage, timing in finished:
            for name, counter in self._tokens.items():
                counter.inc(getattr(usage, name))
            self._queued.observe(timing.queued)
            self._first_token.observe(timing.first_token)
            if usage.completion_tokens > 1:
                self._per_token.observe((timing.total - timing.first_token) / (usage.completion_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("jaxllm_serving", "1 if requests are taken.", value=status["state"] == "serving")
        if load := status.get("load"):
            for field, (family, name, text) in _LOAD.items():
                yield family(f"jaxllm_{name}", text, value=load[field])
        if workers := status.get("workers"):
            states = GaugeMetricFamily("jaxllm_worker_state", "1 for a worker's state.", labels=["worker", "state"])
            for worker in workers:
                states.add_metric([worker["name"], worker["state"]], 1)
            yield states
            for field, (name, text) in _WORKER.items():
                gauge = GaugeMetricFamily(f"jaxllm_worker_{name}", text, labels=["worker"])
                for worker in workers:
                    gauge.add_metric([worker["name"]], worker.get(field) or 0)
                yield gauge
        replicas = [r | r.get("load", {}) | {"serving": r["state"] == "serving"} for r in status.get("replicas", ())]
        for field, (family, name, text) in _REPLICA.items() if replicas else ():
            metric = family(f"jaxllm_replica_{name}", text, labels=["replica"])
            for replica in replicas:
                metric.add_metric([str(replica["number"])], replica.get(field, 0))
            yield metric

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(f"jaxllm_{name}_seconds", text, labels, buckets=_SECONDS, registry=self.registry)
