"""Prometheus metrics, and the line in the log."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxinfer.outputs import Stats

logger = logging.getLogger(__name__)

LOG_SECONDS = 5.0
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
# Each is a field of Stats.
_GAUGES = {
    "running_sequences": "Samples that have a place in the batch",
    "waiting_sequences": "Samples that wait for one",
    "pages_in_use": "KV pages held by live requests",
    "pages_total": "KV pages in the pool",
}
_COUNTERS = {
    "prefilled_tokens": "Prompt tokens computed, without prefix hits",
    "generated_tokens": "Tokens drawn",
    "preemptions": "Samples that lost their pages",
    "compilations": "Programs compiled",
    "drafted_tokens": "Speculative tokens checked",
    "accepted_tokens": "Speculative tokens kept",
}
# The others count or time tokens, so two readings would give away the length of a prompt between.
_LOAD = [
    "jaxinfer_running_sequences",
    "jaxinfer_waiting_sequences",
    "jaxinfer_pages_total",
    "jaxinfer_compilations_total",
]


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        self._registry = registry = CollectorRegistry(auto_describe=True)
        registry.register(self)
        ProcessCollector(registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"jaxinfer_{name}_seconds", about, buckets=_SECONDS, registry=registry)

        self.first_token = seconds("time_to_first_token", "Of streamed requests")
        self.duration = seconds("request_duration", "Of requests that reached the engine")
        self.finished = Counter(
            "jaxinfer_finished_samples",
            "Those never sent count as abort",
            ["finish_reason"],
            registry=registry,
        )

    def render(self, only_load: bool) -> bytes:
        registry = self._registry
        return generate_latest(registry.restricted_registry(_LOAD) if only_load else registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, about in fields.items():
                yield family(f"jaxinfer_{name}", about, getattr(stats, name))

    async def log_for_ever(self) -> None:
        """An idle server is quiet."""
        before, then = self._stats(), time.monotonic()
        while True:
            await asyncio.sleep(LOG_SECONDS)
            stats, now = self._stats(), time.monotonic()
            if stats.computed_tokens > before.computed_tokens or stats.running_sequences:
                logger.info(
                    "prompt %.1f tokens/s, generation %.1f tokens/s, %d running, %d waiting, "
                    "KV cache %.1f%% used",
                    (stats.prefilled_tokens - before.prefilled_tokens) / (now - then),
                    (stats.generated_tokens - before.generated_tokens) / (now - then),
                    stats.running_sequences,
                    stats.waiting_sequences,
                    100 * stats.pages_in_use / stats.pages_total,
                )
            before, then = stats, now
