"""Chooses the services that a tick reconciles, so that a thousand settled services cost almost nothing.

A watch queues a service whenever one of its objects changes. This module covers the inputs that no watch reports: the
clock, the measurements, and the answers of pods. A decision that reads a new input of that sort needs a line in
`_inputs` or in `_needs_every_tick`. Otherwise it waits for the periodic resync.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import TypeVar

from slicewise.api.schema import duration
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import ConditionType, Role
from slicewise.clients.pods import PodClient
from slicewise.controller.metrics.measurements import Measurements
from slicewise.controller.runtime.cache import ClusterCache
from slicewise.controller.service.backlogs import BacklogListener
from slicewise.controller.service.observe_members import MemberObserver
from slicewise.controller.service.payload_logs import PayloadLogPoller
from slicewise.controller.service.recommenders import Recommenders
from slicewise.controller.service.server_states import ServerStatePoller
from slicewise.kube.client import INFERENCE_SERVICES, PODS
from slicewise.policy.observed import Problem
from slicewise.shared.certificates import CertificateState
from slicewise.shared.pods import is_custom_engine, is_serving

# Every service is reconciled this often, which retries the writes whose failure is only logged. At 3 ms for each of
# 1,000 services, that takes 1% of a core.
RESYNC_PERIOD = timedelta(minutes=5)
# While one of these holds, something is under way or has a deadline.
_UNSETTLED = frozenset({ConditionType.RECONCILING, ConditionType.STALLED, ConditionType.POD_RESTARTED})

_AnswerT = TypeVar("_AnswerT")


@dataclass
class ResyncSchedule:
    cache: ClusterCache
    pods: PodClient
    measurements: Measurements
    recommenders: Recommenders
    servers: ServerStatePoller
    members: MemberObserver
    backlogs: BacklogListener
    payload_logs: PayloadLogPoller
    router_refusals: Mapping[str, Problem]
    _has_keys: dict[Key, list[bool | None]] = field(default_factory=dict)
    _certificates: dict[Key, list[CertificateState | None]] = field(default_factory=dict)
    _last_inputs: dict[Key, object] = field(default_factory=dict)
    _next_resync: dict[Key, datetime] = field(default_factory=dict)

    def invalidate(self) -> None:
        """Makes every service due at the next tick."""
        self._last_inputs = {}

    async def poll_secrets(self) -> None:
        """Asks the routers about each Secret of API keys or of a certificate once, however many services name it."""
        self._has_keys, self._certificates = await asyncio.gather(
            self._ask_about(_api_key_secret, self.pods.has_keys), self._ask_about(_tls_secret, self.pods.certificates)
        )

    async def _ask_about(
        self,
        secret_of: Callable[[InferenceService], Key | None],
        ask: Callable[[Iterable[str], str, str], Awaitable[_AnswerT]],
    ) -> dict[Key, _AnswerT]:
        users = {secret: service.key for service in self.cache.services() if (secret := secret_of(service))}
        questions = (ask(self.cache.routers(user.namespace), user.name, secret.name) for secret, user in users.items())
        return dict(zip(users, await asyncio.gather(*questions), strict=True))

    def due(self, now: datetime) -> list[Key]:
        """Returns the services that are not settled, whose inputs have changed, or whose periodic resync has come."""
        keys = self.cache.keys(INFERENCE_SERVICES)
        routers_are_ready = {
            namespace: all(map(is_serving, self.cache.concerning(PODS, namespace)))
            for namespace in {key.namespace for key in keys}
        }
        inputs = {
            service.key: self._inputs(service, now)
            for service in self.cache.services()
            if routers_are_ready[service.key.namespace] and not self._needs_every_tick(service)
        }
        unchanged = {key for key in inputs if inputs[key] == self._last_inputs.get(key)}
        self._last_inputs = inputs
        skipped = unchanged - self._take_periodic(keys, now)
        return [key for key in keys if key not in skipped]

    def _needs_every_tick(self, service: InferenceService) -> bool:
        status = service.status
        return bool(
            status.observed_generation != service.metadata.generation
            or any(each.status == "True" and each.type in _UNSETTLED for each in status.conditions)
            or (status.rollout and status.rollout.watch_until)
            or status.revision(Role.PREVIOUS)
            or any(each.type == ConditionType.ADAPTERS_READY and each.status != "True" for each in status.conditions)
            or status.experiment
            or status.sizing
            or service.spec.scaling.metrics
            or self.backlogs.of(service.key)
            or not all(map(is_serving, self.cache.storage_pods(service.key)))
            # A pod that is not ready has deadlines, and another engine's pod is checked for hangs.
            or any(not is_serving(pod) or is_custom_engine(pod) for pod in self.cache.with_workers(service.key))
        )

    def _inputs(self, service: InferenceService, now: datetime) -> object:
        key = service.key
        recommendation = self.recommenders.latest(key, now)
        is_idle = False
        if recommendation:
            # The idle time grows at each tick, but matters only when it reaches idleAfter.
            scaling = service.spec.scaling
            is_idle = not scaling.min_replicas and recommendation.idle_for >= duration(scaling.idle_after)
            recommendation = replace(recommendation, idle_for=timedelta())
        secret = _api_key_secret(service)
        tls_secret = _tls_secret(service)
        return (
            service.metadata.resource_version,
            self.measurements.load(key),
            recommendation,
            is_idle,
            self.servers.states(self.cache.concerning(PODS, key)),
            self.members.workloads(service, now),
            self.members.replica_limit(service),
            self.router_refusals.get(key.namespace),
            self.payload_logs.failure(key),
            secret and self._has_keys.get(secret),
            tls_secret and self._certificates.get(tls_secret),
        )

    def _take_periodic(self, keys: list[Key], now: datetime) -> set[Key]:
        """Each service's first resync is at a random time, so that they are spread evenly over the ticks."""
        self._next_resync = {key: self._next_resync.get(key) or now + random.random() * RESYNC_PERIOD for key in keys}
        due = {key for key, time in self._next_resync.items() if time <= now}
        self._next_resync |= dict.fromkeys(due, now + RESYNC_PERIOD)
        return due


def _tls_secret(service: InferenceService) -> Key | None:
    tls = service.spec.traffic.tls
    return Key(service.metadata.namespace, tls.secret_name) if tls else None


def _api_key_secret(service: InferenceService) -> Key | None:
    name = service.spec.traffic.api_key_secret_name
    return Key(service.metadata.namespace, name) if name else None
