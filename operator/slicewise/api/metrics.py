"""The series that routers export and the operator reads back from Prometheus."""

from enum import StrEnum

REQUESTS = "slicewise_router_requests_total"
LATENCY = "slicewise_router_latency_seconds"
OLDEST_SECONDS = "slicewise_router_oldest_request_seconds"
BUSY_SECONDS = "slicewise_router_busy_seconds_total"
SPARED = "slicewise_router_spared_requests_total"
RETRIES = "slicewise_router_retries_total"
EJECTED = "slicewise_router_ejected_pods"
CPU_SECONDS = "slicewise_router_cpu_seconds_total"

# Most Prometheus setups overwrite `namespace` and `service` with the target's own, so neither is used.
NAMESPACE = "model_namespace"
MODEL = "model"
REVISION = "revision"
OUTCOME = "outcome"

# From 1 ms to 71 s in steps of 25%: fine enough to tell a slower canary from its stable.
LATENCY_BUCKETS = tuple(float(f"{0.001 * 1.25**step:.3g}") for step in range(51))


class Outcome(StrEnum):
    OK = "ok"
    REJECTED = "rejected"
    FAILED = "failed"
    ABANDONED = "abandoned"

    @classmethod
    def of(cls, status: int) -> "Outcome":
        if status >= 500 or status == 429:
            return cls.FAILED
        return cls.REJECTED if status >= 400 else cls.OK
