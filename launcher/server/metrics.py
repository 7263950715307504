"""What `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuplan.launcher.ipc.events import WorkerStatus
from gpuplan.launcher.server.async_client import AsyncPoolClient

BUCKETS_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The server's Prometheus registry, and the collector of the figures that are read at each scrape."""

    def __init__(self, pool_client: AsyncPoolClient) -> None:
        self.pool_client = pool_client
        self.workers: tuple[WorkerStatus, ...] = ()
        self.registry = own = CollectorRegistry()
        self.requests = Counter("gpuplan_requests", "HTTP requests", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "gpuplan_request_seconds", "Time to a reply's end", ["route"], registry=own, buckets=BUCKETS_SECONDS
        )
        self.recoveries = Counter("gpuplan_recoveries", "Faults that were recovered from", ["kind"], registry=own)
        own.register(self)

    def collect(self) -> Iterator[Metric]:
        pool_client, totals = self.pool_client, self.pool_client.totals
        yield GaugeMetricFamily("gpuplan_ready", "1 while requests are taken", pool_client.status.takes_requests)
        yield GaugeMetricFamily("gpuplan_open_prompts", "Prompts that wait or run", len(pool_client.in_flight))
        yield CounterMetricFamily("gpuplan_prompt_tokens", "Tokens of the prompts answered", totals.prompt_tokens)
        yield CounterMetricFamily("gpuplan_new_tokens", "Tokens of the answers", totals.new_tokens)
        for name, about in (
            ("sequences", "Sequences running"),
            ("kv_share", "Share of the KV cache in use"),
            ("measured_peak_bytes", "Most memory held so far"),
            ("predicted_peak_bytes", "Memory planned for"),
        ):
            family = GaugeMetricFamily(f"gpuplan_worker_{name}", about, labels=["worker"])
            for worker in self.workers:
                family.add_metric([worker.label], getattr(worker, name))
            yield family
