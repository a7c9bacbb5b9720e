"""Prometheus metrics, and the periodic throughput line in the log."""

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
_LATENCY_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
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
# Any client may see these. The others count or time tokens, so two readings would give away the
# length of another client's prompt.
_LOAD_METRICS = [
    "jaxinfer_running_sequences",
    "jaxinfer_waiting_sequences",
    "jaxinfer_pages_total",
    "jaxinfer_compilations_total",
]


class Metrics(Collector):
    """The server's own histograms, and a collector that reads the engine's `Stats`."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        registry = CollectorRegistry(auto_describe=True)
        self._registry = registry
        registry.register(self)
        ProcessCollector(registry=registry)

        def latency_histogram(name: str, description: str) -> Histogram:
            return Histogram(
                f"jaxinfer_{name}_seconds", description, buckets=_LATENCY_BUCKETS, registry=registry
            )

        self.first_token = latency_histogram("time_to_first_token", "Of streamed requests")
        self.duration = latency_histogram("request_duration", "Of requests that reached the engine")
        self.finished = Counter(
            "jaxinfer_finished_samples",
            "Those never sent count as abort",
            ["finish_reason"],
            registry=registry,
        )

    def render(self, only_load: bool) -> bytes:
        registry = self._registry
        return generate_latest(
            registry.restricted_registry(_LOAD_METRICS) if only_load else registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for family, fields in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in fields.items():
                yield family(f"jaxinfer_{name}", description, getattr(stats, name))

    async def log_forever(self) -> None:
        """Log the throughput every `LOG_SECONDS`, unless the server is idle."""
        previous_stats = self._stats()
        previous_time = time.monotonic()
        while True:
            await asyncio.sleep(LOG_SECONDS)
            stats = self._stats()
            now = time.monotonic()
            if stats.computed_tokens > previous_stats.computed_tokens or stats.running_sequences:
                logger.info(
                    "prompt %.1f tokens/s, generation %.1f tokens/s, %d running, %d waiting, "
                    "KV cache %.1f%% used",
                    (stats.prefilled_tokens - previous_stats.prefilled_tokens)
                    / (now - previous_time),
                    (stats.generated_tokens - previous_stats.generated_tokens)
                    / (now - previous_time),
                    stats.running_sequences,
                    stats.waiting_sequences,
                    100 * stats.pages_in_use / stats.pages_total,
                )
            previous_stats = stats
            previous_time = now
