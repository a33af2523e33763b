"""The server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._model = model

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            family = Histogram(f"slicewise_server_{name}", meaning, ["model"], buckets=buckets, registry=registry)
            return family.labels(model)

        self._requests = Counter(
            "slicewise_server_requests_total", "Inference requests, by status.", ["model", "code"], registry=registry
        )
        for code in (200, 400, 500, 503):
            self._requests.labels(model, code)
        self._request_seconds = histogram("request_seconds", "Time to answer an inference request.")
        self.queue_seconds = histogram("queue_seconds", "How long the oldest row of each batch waited.")
        self.batch_seconds = histogram("batch_seconds", "Time in the model, per batch.")
        self.batch_rows = histogram("batch_rows", "Rows per batch.", _ROWS)
        self.queued_rows = Gauge(
            "slicewise_server_queued_rows", "Rows waiting for the model.", ["model"], registry=registry
        ).labels(model)

    def answered(self, status: int, seconds: float) -> None:
        self._requests.labels(self._model, status).inc()
        self._request_seconds.observe(seconds)
