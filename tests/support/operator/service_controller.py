"""The real controller of InferenceServices, over an API server that lives in memory and runs no pods."""

import json
from datetime import UTC, datetime
from itertools import count
from unittest.mock import AsyncMock

from slicewise.api import names
from slicewise.api.service import Key
from slicewise.api.status import PodDefaults
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.metrics.model_pool_pods import ModelPoolPoller
from slicewise.controller.runtime.available_gpus import AvailableGpus
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.runtime.deployments import DeploymentObserver
from slicewise.controller.runtime.environments import PodEnvironments
from slicewise.controller.runtime.namespaces import NamespaceReader
from slicewise.controller.runtime.writer import Writer
from slicewise.controller.service.apply import PlanApplier
from slicewise.controller.service.backlogs import BacklogListener
from slicewise.controller.service.observe import ServiceObserver
from slicewise.controller.service.observe_adapters import AdapterObserver
from slicewise.controller.service.observe_members import MemberObserver
from slicewise.controller.service.observe_workloads import WorkloadObserver
from slicewise.controller.service.payload_logs import PayloadLogPoller
from slicewise.controller.service.recommenders import Recommenders
from slicewise.controller.service.reconcile import ServiceReconciler
from slicewise.controller.service.replays import ReplayReader
from slicewise.controller.service.revision_store import RevisionStore
from slicewise.controller.service.reward_stores import RewardStores
from slicewise.controller.service.server_states import ServerStatePoller
from slicewise.controller.settings import OperatorSettings
from slicewise.kube.client import CONTROLLER_REVISIONS, EVENTS, INFERENCE_SERVICES, NODES, ApiError, Kind
from slicewise.policy.gpu.devices.inventory import GpuSupply
from slicewise.workloads.router import RouterSettings

KEY = Key("team", "m")
_SETTINGS = OperatorSettings(
    namespace="system",
    host=None,
    port=0,
    server_image="server:2",
    prometheus_url="",
    prometheus_access=None,
    scrape_seconds=5,
    router=RouterSettings("router:2"),
    mig_config_map=None,
    pod_defaults=PodDefaults(anti_affinity=True),
)


class ServiceCluster:
    """It stands in for the client. `admit` sees each write before it is made, and may raise."""

    def __init__(self, spec, status=None, **metadata):
        self.objects = {}
        self.writes = []
        self.events = []
        self.admit = lambda body: None
        self._versions = count(1)
        self.restart_operator()
        head = {"apiVersion": names.API_VERSION, "kind": names.KIND}
        metadata = KEY._asdict() | {"generation": 1} | metadata
        self.put(head | {"metadata": metadata, "spec": spec, "status": status or {}})

    def restart_operator(self):
        self._cache = cache = ClusterCache(lambda *_: gpus.invalidate())
        gpus = AvailableGpus(cache, lambda: GpuSupply(cache.all(NODES)))
        for (kind, _), body in self.objects.items():
            cache.put(kind, body)
        writer = Writer(self, cache)
        pods = AsyncMock()
        measurements = Measurements(None, _SETTINGS.scrape_seconds)
        recommenders = Recommenders()
        servers = ServerStatePoller(pods)
        self.payload_logs = PayloadLogPoller(pods, cache)
        observer = ServiceObserver(
            settings=_SETTINGS,
            cache=cache,
            pods=pods,
            workloads=WorkloadObserver(DeploymentObserver(self, gpus), cache, servers, measurements),
            members=MemberObserver(cache, ModelPoolPoller(pods, cache), {}),
            adapters=AdapterObserver(cache, servers, {}),
            measurements=measurements,
            backlogs=BacklogListener(pods, None),
            recommenders=recommenders,
            reward_stores=RewardStores(self, pods, cache, _SETTINGS.namespace),
            replays=ReplayReader(pods, cache),
            payload_logs=self.payload_logs,
            environments=PodEnvironments(_SETTINGS.pod_environment, NamespaceReader(self, cache), gpus),
            router_refusals={},
            started=datetime.now(UTC),
        )
        applier = PlanApplier(cache, writer, pods, gpus, _SETTINGS.router)
        self._queued = set()
        revisions = RevisionStore(cache, writer)
        self._reconciler = ServiceReconciler(
            cache, writer, observer, applier, revisions, recommenders, self._queued.add
        )

    async def settle(self):
        """Reconciles until a reconcile neither writes nor asks for another."""
        for _ in range(10):
            written = len(self.writes)
            self._queued.clear()
            await self._reconciler.reconcile(KEY)
            if len(self.writes) == written and not self._queued:
                return self
        raise AssertionError("the controller does not settle")

    async def edit(self, **spec):
        service = self.objects[INFERENCE_SERVICES, KEY]
        metadata = service["metadata"] | {"generation": service["metadata"]["generation"] + 1}
        self.put(service | {"metadata": metadata, "spec": service["spec"] | spec})
        return await self.settle()

    @property
    def status(self):
        return self.objects[INFERENCE_SERVICES, KEY]["status"]

    def condition(self, kind):
        found = next(each for each in self.status["conditions"] if each["type"] == kind)
        return found["status"], found["reason"]

    def all(self, kind):
        return {key.name: body for (own_kind, key), body in self.objects.items() if own_kind == kind}

    def put(self, body):
        """Stores an object as someone other than the operator would."""
        place = Kind.of(body), Key.of(body)
        version = str(next(self._versions))
        known = self.objects.get(place, {"metadata": {"uid": f"uid-{version}"}})
        metadata = {"generation": 1} | body["metadata"] | {"uid": known["metadata"]["uid"], "resourceVersion": version}
        self.objects[place] = json.loads(json.dumps(body | {"metadata": metadata}))
        self._cache.put(place[0], self.objects[place])
        return self.objects[place]

    def remove(self, body):
        self._cache.remove(Kind.of(body), self.objects.pop((Kind.of(body), Key.of(body))))

    async def get(self, kind, key):
        return self.objects.get((kind, key))

    async def apply(self, body):
        self.admit(body)
        known = self.objects.get((CONTROLLER_REVISIONS, Key.of(body)))
        if known and known["data"] != body["data"]:
            raise ApiError(422, "data: field is immutable")
        self.writes.append(body)
        return self.put(body)

    async def replace(self, body, subresource):
        return await self.apply(body)

    async def merge(self, path, patch):
        assert path == INFERENCE_SERVICES.path(*KEY)
        service = self.objects[INFERENCE_SERVICES, KEY]
        annotations = service["metadata"].get("annotations", {}) | patch["metadata"]["annotations"]
        return await self.apply(service | {"metadata": service["metadata"] | {"annotations": annotations}})

    async def create(self, body):
        assert Kind.of(body) == EVENTS
        self.events.append(body["reason"])

    async def delete(self, kind, body, **_):
        self.admit(body)
        self.writes.append(body)
        self.remove(body)
