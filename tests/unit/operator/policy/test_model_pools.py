from datetime import UTC, datetime, timedelta

import pytest

from slicewise.api.model_pool import ModelPool, ModelPoolScaling
from slicewise.api.spec import Spec
from slicewise.api.status import Pin, PodDefaults, Revision, Role
from slicewise.policy.model_pools import members, plan, scaling
from slicewise.policy.model_pools.scaling import PoolDemand, PoolTraffic
from slicewise.policy.observed import Severity, Unknown, WorkloadState
from slicewise.policy.pods.environment import PodEnvironment
from slicewise.workloads import model_pool as workloads
from slicewise_common.members import FailureKind, MemberFailure, MemberState, PoolPodState
from tests.support.operator.manifests import model_pool

NOW = datetime(2027, 1, 1, tzinfo=UTC)
SPEC = Spec.model_validate({"model": {"uri": "s3://b/m", "secretName": "s3"}, "modelPool": "p"})
NEW = Revision(name="m-1", role=Role.STABLE, image="i", replicas=1, model_pool="p", created_at=NOW, pin=Pin())
SERVED = NEW.model_copy(update={"has_served": True, "pin": Pin(version="v1")})
POOL = ModelPool.model_validate(model_pool())


def pod(**state):
    return PoolPodState({"m-1": MemberState(**{"id": members.entry_id(NEW)} | state)})


def workload(revision, *pods, pool=POOL, now=NOW):
    observed = members.ObservedModelPool(pool, {f"pod-{number}": each for number, each in enumerate(pods)})
    return members.workload(revision, observed, SPEC.model, now)


def test_a_new_member_is_ready_once_a_pod_has_loaded_that_very_revision():
    assert [workload(NEW, each).ready for each in (None, pod(), pod(weights="v1", id="an earlier one"))] == [0, 0, 0]
    state = workload(NEW, pod(), pod(weights="v1"))
    assert (state.ready, state.weights) == (1, ("v1",))


def test_a_members_state_does_not_change_as_its_pool_scales():
    assert workload(SERVED, pod(weights="v1")) == workload(SERVED, pod(weights="v1"), pod(), None)


@pytest.mark.parametrize(
    ("kind", "count", "severity"),
    [("LoadFailed", 2, "PASSING"), ("LoadFailed", 3, "FATAL"), ("Crashed", 1, "PASSING"), ("Hung", 2, "FATAL")],
)
def test_a_member_that_keeps_failing_is_broken(kind, count, severity):
    state = workload(SERVED, pod(failure=MemberFailure(FailureKind(kind), "why", count, 0)))
    assert (state.ready, state.problem.reason, state.problem.severity) == (0, "SetAside", Severity[severity])
    assert ("add s3 to its pod.envFrom" in state.problem.message) == (kind == "LoadFailed")


def test_a_missing_pool_stalls_its_member_only_after_a_while():
    problems = [workload(NEW, pool=None, now=NOW + timedelta(minutes=age)).problem for age in (0, 2)]
    assert [each.severity for each in problems] == [Severity.PASSING, Severity.LASTING]


def test_a_variant_leaves_the_pool_only_if_it_needs_pods_of_its_own():
    variants = [
        {"name": "a", "percent": 1, "model": {"uri": "s3://b/a"}},
        {"name": "b", "percent": 1, "model": {"uri": "s3://b/b"}, "gpu": {"count": 1}},
    ]
    spec = Spec.model_validate(SPEC.wire() | {"experiment": {"variants": variants}})
    assert [each.template(spec.template()).model_pool for each in spec.variants] == ["p", None]


def counts(*minutes):
    """Each minute has a request rate, the busy pods and the share of time spent on reloads."""
    decided = None
    for minute, (rate, busy_pods, reloading) in enumerate(minutes):
        traffic = Unknown("") if rate is None else PoolTraffic(rate, busy_pods)
        now = NOW + timedelta(minutes=minute)
        ready = decided.replicas if decided else 1
        settings = ModelPoolScaling(max_replicas=4, scale_down_after="2m")
        decided = scaling.decide(settings, decided, PoolDemand(traffic, reloading, (1, "m")), ready, now)
        yield decided.replicas


def test_a_pool_follows_its_load_up_at_once_and_down_after_a_while():
    assert list(counts((9, 2, 0), (9, 9, 0), *[(9, 0.1, 0)] * 3)) == [3, 4, 4, 4, 1]
    assert list(counts((9, 2, 0), *[(None, None, 0)] * 4)) == [3] * 5


def test_a_pool_that_thrashes_grows_and_stays_so_until_its_traffic_falls():
    thrashing = [(100, 0.1, 0.5)] * 3
    assert list(counts(*thrashing, *[(100, 0.1, 0)] * 5, *[(50, 0.1, 0)] * 3)) == [1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 1]


def test_an_upgrade_restarts_no_pod_of_a_pool_and_a_new_spec_does():
    def applied(pool, image):
        demand = PoolDemand(PoolTraffic(0, 0), 0, (0, ""))
        facts = plan.ModelPoolFacts(PodEnvironment(image, pod_defaults=PodDefaults()), WorkloadState(), demand, 0)
        pool = pool.model_copy(update={"status": plan.next_status(pool, facts, NOW)})
        return pool, workloads.deployment(pool, pool.status.pods, 1)["spec"]["template"]["spec"]["containers"][0]

    pool, first = applied(POOL, "old")
    assert applied(pool, "new")[1] == first
    _, changed = applied(pool.model_copy(update={"spec": pool.spec.model_copy(update={"memory": "3Gi"})}), "new")
    assert (changed["image"], changed["resources"]["requests"]["memory"]) == ("new", "4096Mi")
