"""Names the series that routers export and that the operator reads back from Prometheus."""

from enum import StrEnum

REQUESTS = "slicewise_router_requests_total"
LATENCY = "slicewise_router_latency_seconds"
TRIAL_REQUESTS = "slicewise_router_trial_requests_total"
TRIAL_LATENCIES = "slicewise_router_trial_latencies_total"
OLDEST_SECONDS = "slicewise_router_oldest_request_seconds"
BUSY_SECONDS = "slicewise_router_busy_seconds_total"
ARRIVALS = "slicewise_router_arrivals_total"
BURST_RATE = "slicewise_router_crowding_total"
MISSED = "slicewise_router_missed_requests_total"
TOO_SLOW = "slicewise_router_too_slow_requests_total"
WAITED_SECONDS = "slicewise_router_waited_seconds_total"
SERVICE_SECONDS = "slicewise_router_work_seconds_total"
UNLOADED_SECONDS = "slicewise_router_alone_seconds_total"
LOW_PRIORITY = "slicewise_router_low_priority_requests_total"
SPARED = "slicewise_router_spared_requests_total"
FAILOVERS = "slicewise_router_failover_requests_total"
TOKENS = "slicewise_router_tokens_total"
RETRIES = "slicewise_router_retries_total"
EJECTED = "slicewise_router_ejected_pods"
PAYLOADS_SAMPLED = "slicewise_router_payload_log_sampled_total"
PAYLOADS_WRITTEN = "slicewise_router_payload_log_written_total"
PAYLOADS_DROPPED = "slicewise_router_payload_log_dropped_total"
PAYLOADS_QUEUED = "slicewise_router_payload_log_queued"
CPU_SECONDS = "slicewise_router_cpu_seconds_total"

# Most Prometheus setups overwrite `namespace` and `service` with the target's own, so neither is used.
NAMESPACE = "model_namespace"
MODEL = "model"
REVISION = "revision"
OUTCOME = "outcome"
BAND = "band"
KEY = "key"
KIND = "kind"

# The buckets run from 1 ms to 71 s in steps of 25%.
LATENCY_BUCKETS = tuple(float(f"{0.001 * 1.25**step:.3g}") for step in range(51))


def allowed_wait(objective: float | None, unloaded_latency: float) -> float:
    """Returns the seconds that a request may queue, given those that it would take on an idle replica.

    With no objective, or one that it could never meet, it may wait for two requests like itself, or a quarter second.
    """
    if objective and unloaded_latency < objective:
        return objective - unloaded_latency
    return max(0.25, 2 * unloaded_latency)


def slot_seconds(objective: float | None) -> float:
    """Returns the time within which arrivals compete for the same replicas: the objective, held to 50 ms to 1 s."""
    return min(max(objective or 0.25, 0.05), 1)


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
