"""A tick must skip a settled service, and never one that has something to do."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from slicewise.api import names
from slicewise.api.service import Key
from slicewise.controller import resync
from slicewise.controller.metrics.model_pool_pods import ModelPoolPoller
from slicewise.controller.resync import RESYNC_PERIOD, ResyncSchedule
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.service.observe_members import MemberObserver
from slicewise.controller.service.recommenders import Recommenders
from slicewise.kube.client import INFERENCE_SERVICES, PODS
from slicewise.policy.autoscaling.signals import ScalingSignals, ServiceLoad
from slicewise.policy.observed import Problem, Unknown, Workloads, WorkloadState

KEY = Key("team", "m")
START = datetime(2030, 1, 1, tzinfo=UTC)


class Ticker:
    """Holds one settled service, and the inputs of its reconcile that no watch reports."""

    def __init__(self):
        self.now = START
        self.load = ServiceLoad(0, 0)
        self.backlog = 0
        self.server_state = None
        self.has_keys = [True]
        self.key_questions = 0
        self.refusals = {}
        self._versions = count(1)
        self.cache = ClusterCache(lambda *_: None)
        self.recommenders = Recommenders()
        self.schedule = ResyncSchedule(
            members=MemberObserver(self.cache, ModelPoolPoller(None, self.cache), {}),
            cache=self.cache,
            pods=SimpleNamespace(has_keys=self._has_keys, certificates=None),
            measurements=SimpleNamespace(load=lambda _: self.load),
            recommenders=self.recommenders,
            servers=SimpleNamespace(states=lambda _: [self.server_state]),
            backlogs=SimpleNamespace(of=lambda _: self.backlog),
            payload_logs=SimpleNamespace(failure=lambda _: None),
            router_refusals=self.refusals,
        )
        self.put_service()
        self.put_pod()

    def put_service(self, name=KEY.name, status=None, **spec):
        spec = {"model": {"uri": "hf://org/model"}, "traffic": {"apiKeySecretName": "keys"}} | spec
        body = {"spec": spec, "status": {"observedGeneration": 1} | (status or {})}
        self.cache.put(INFERENCE_SERVICES, body | {"metadata": self._metadata(name, generation=1)})

    def put_pod(self, ready="True", labels=None):
        metadata = self._metadata("pod", labels={names.SERVICE_LABEL: KEY.name} if labels is None else labels)
        self.cache.put(PODS, {"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}})

    async def tick(self):
        self.now += timedelta(seconds=5)
        await self.schedule.poll_secrets()
        self.recommenders.learn(lambda _: self.load, self.now)
        return self.schedule.due(self.now)

    async def ticks(self, number):
        return [bool(await self.tick()) for _ in range(number)]

    def _metadata(self, name, **more):
        version = str(next(self._versions))
        return {"namespace": KEY.namespace, "name": name, "uid": name, "resourceVersion": version, **more}

    async def _has_keys(self, *_):
        self.key_questions += 1
        return self.has_keys


@pytest.fixture
def ticker(monkeypatch):
    monkeypatch.setattr(resync, "random", SimpleNamespace(random=lambda: 1))
    return Ticker()


def holding(kind):
    condition = {"type": kind, "status": "True", "reason": "", "message": ""}
    return {"conditions": [condition | {"lastTransitionTime": START, "observedGeneration": 1}]}


CHANGES = {
    "load": lambda ticker: setattr(ticker, "load", ServiceLoad(1, 1)),
    "no metrics": lambda ticker: setattr(ticker, "load", Unknown("down")),
    "a server's answer": lambda ticker: setattr(ticker, "server_state", "other weights"),
    "an emptied Secret": lambda ticker: setattr(ticker, "has_keys", [False]),
    "a refused router": lambda ticker: ticker.refusals.update(team=Problem("Forbidden", "")),
    "a node": lambda ticker: ticker.schedule.invalidate(),
    "a write": lambda ticker: ticker.put_service(),
}
UNSETTLED = {
    "a new spec": lambda ticker: ticker.put_service(status={"observedGeneration": 0}),
    "an invalid spec": lambda ticker: ticker.put_service(model={}),
    "a rollout": lambda ticker: ticker.put_service(status=holding("Reconciling")),
    "a watch": lambda ticker: ticker.put_service(
        status={"rollout": {"revision": "m-1", "phase": "Promoted", "startedAt": START, "watchUntil": START}}
    ),
    "a previous revision": lambda ticker: ticker.put_service(
        status={"revisions": [{"name": "m-0", "role": "Previous", "image": "server"}]}
    ),
    "a stall": lambda ticker: ticker.put_service(status=holding("Stalled")),
    "a recent restart": lambda ticker: ticker.put_service(status=holding("PodRestarted")),
    "targets": lambda ticker: ticker.put_service(scaling={"metrics": [{"type": "GPUMemory", "target": 50}]}),
    "a backlog": lambda ticker: setattr(ticker, "backlog", 1),
    "a starting pod": lambda ticker: ticker.put_pod(ready="False"),
    "a starting router": lambda ticker: ticker.put_pod(ready="False", labels={}),
    "another engine": lambda ticker: ticker.put_pod(labels={names.SERVICE_LABEL: "m", names.CUSTOM_ENGINE_LABEL: ""}),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_settled_service_is_reconciled_once_for_a_change(ticker, change):
    assert await ticker.ticks(2) == [True, False]
    CHANGES[change](ticker)
    assert await ticker.ticks(2) == [True, False]


@pytest.mark.parametrize("cause", UNSETTLED)
async def test_a_service_that_is_not_settled_is_reconciled_at_every_tick(ticker, cause):
    UNSETTLED[cause](ticker)
    assert await ticker.ticks(3) == [True] * 3


async def test_an_idle_service_is_reconciled_at_the_tick_that_reaches_idle_after(ticker):
    ticker.put_service(scaling={"minReplicas": 0, "idleAfter": "30s"})
    workloads = Workloads({"m-1": WorkloadState(pods=1, ready=1)})
    ticker.recommenders.track(ticker.cache.service(KEY), workloads, ScalingSignals(START, load=ticker.load), START)
    assert await ticker.ticks(7) == [True, False, False, False, False, True, False]


async def test_periodic_resyncs_are_spread_over_the_period_and_a_shared_secret_is_asked_about_once(monkeypatch):
    monkeypatch.setattr(resync, "random", random.Random(0))
    ticker = Ticker()
    for number in range(239):
        ticker.put_service(f"m{number}")
    await ticker.tick()
    ticks = [await ticker.tick() for _ in range(2 * RESYNC_PERIOD // timedelta(seconds=5))]
    assert Counter(key for due in ticks for key in due) == dict.fromkeys(ticker.cache.keys(INFERENCE_SERVICES), 2)
    assert max(map(len, ticks)) < 30
    assert ticker.key_questions == len(ticks) + 1
