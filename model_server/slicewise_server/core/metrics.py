"""This module defines the server's Prometheus metrics.

They are plain numbers that only the event loop writes, turned into series at each scrape: a request makes six
observations, and prometheus_client's locked histograms would cost more than a small model does.
"""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

_PREFIX = "slicewise_server_"
_SECONDS_BUCKETS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
)
_ROWS_BUCKETS = tuple(2**power for power in range(11))


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = _SECONDS_BUCKETS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def export(self, family: HistogramMetricFamily, *labels: str) -> HistogramMetricFamily:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)
        return family


class Metrics:
    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._statuses = Counter(dict.fromkeys((200, 400, 500, 503), 0))
        self._request_seconds = Histogram()
        self.decode = Histogram()
        self.prepare = Histogram()
        self.queue = Histogram()
        self.model = Histogram()
        self.finish = Histogram()
        self.encode = Histogram()
        self.batch_rows = Histogram(_ROWS_BUCKETS)
        self.out_of_memory = 0
        self.truncated_rows = 0
        self.feature_cache_rows = Counter[str]()
        self.feature_cache_bytes: Callable[[], Mapping[str, int]] = dict
        self.queued_rows: Callable[[], int] = int
        self.low_priority_rows: Callable[[], int] = int
        self.cache_blocks: Callable[[], Mapping[str, int]] = dict
        self.gpu_memory: Callable[[], Mapping[str, int]] = dict

    def sharing_totals(self) -> "Metrics":
        """Returns metrics for a member of a pool, which share these histograms but have gauges of their own."""
        return copy.copy(self)

    def answered(self, status: int, seconds: float) -> None:
        self._statuses[status] += 1
        self._request_seconds.observe(seconds)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        model = self._model

        def histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
            return HistogramMetricFamily(_PREFIX + name, meaning, labels=["model", *labels])

        yield self._request_seconds.export(histogram("request_seconds", "Time to answer a request."), model)
        yield self.batch_rows.export(histogram("batch_rows", "Rows per batch."), model)
        stages = histogram("stage_seconds", "Time in each stage; for the model, per batch.", "stage")
        for stage in ("decode", "prepare", "queue", "model", "finish", "encode"):
            getattr(self, stage).export(stages, model, stage)
        yield stages

        for kind, name, meaning, label, values in (
            (CounterMetricFamily, "requests", "Inference requests, by HTTP status.", ["code"], self._statuses),
            (CounterMetricFamily, "out_of_memory", "Batches that did not fit.", [], {"": self.out_of_memory}),
            (CounterMetricFamily, "truncated_rows", "Rows cut to fit the model.", [], {"": self.truncated_rows}),
            (CounterMetricFamily, "feature_cache_rows", "Rows looked up.", ["result"], self.feature_cache_rows),
            (GaugeMetricFamily, "feature_cache_bytes", "Its size and its limit.", ["kind"], self.feature_cache_bytes()),
            (GaugeMetricFamily, "queued_rows", "Rows waiting for the model.", [], {"": self.queued_rows()}),
            (GaugeMetricFamily, "low_priority_rows", "Rows waiting for idle time.", [], {"": self.low_priority_rows()}),
            (GaugeMetricFamily, "kv_cache_blocks", "Of 16 tokens each.", ["kind"], self.cache_blocks()),
            (GaugeMetricFamily, "gpu_memory_bytes", "GPU memory, as torch sees it.", ["kind"], self.gpu_memory()),
        ):
            family = kind(_PREFIX + name, meaning, labels=["model", *label])
            for key, value in values.items():
                family.add_metric([model, str(key)], value)
            yield family
