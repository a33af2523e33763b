"""This module builds what a pool's pod tells the operator and Prometheus."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from slicewise_common.members import MemberState, PoolPodState
from slicewise_server.core.metrics import Metrics
from slicewise_server.pool.member import Member, Tier
from slicewise_server.pool.members import PoolMembers

_PREFIX = "slicewise_server_pool_"
# Each time that the operator asks, this many loaded members look at their source, so that the store is asked gently.
_SOURCE_POLLS = 4


class PoolReports:
    def __init__(self, pool: str, members: PoolMembers, metrics: Metrics) -> None:
        """`metrics` has the totals of all members. Series for each of them would be too many."""
        self._pool = pool
        self._members = members
        self._metrics = metrics
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._source_turn = 0

    def state(self) -> PoolPodState:
        self._poll_sources()
        states = {revision: self._state_of(member) for revision, member in self._members.by_revision.items()}
        return PoolPodState(states, self._members.reload_seconds)

    def exposition(self) -> bytes:
        loaded = [member.model.metrics for member in self._members.memory.members if member.model]
        self._metrics.queued_rows = lambda: sum(each.queued_rows() for each in loaded)
        self._metrics.low_priority_rows = lambda: sum(each.low_priority_rows() for each in loaded)
        text = self._metrics.exposition() + generate_latest(self._registry)
        loaded.clear()
        return text

    def collect(self) -> Iterator[Metric]:
        members = self._members
        memory = members.memory
        tiers = Counter(dict.fromkeys(Tier, 0))
        tiers.update(member.tier for member in members.by_revision.values())
        set_aside = sum(map(members.failures.is_set_aside, members.by_revision))
        for kind, name, meaning, label, values in (
            (GaugeMetricFamily, "members", "Revisions, by where they are.", ["tier"], tiers),
            (GaugeMetricFamily, "set_aside_members", "Revisions that have failed.", [], {"": set_aside}),
            (GaugeMetricFamily, "used_bytes", "What members hold.", ["memory"], memory.used._asdict()),
            (GaugeMetricFamily, "capacity_bytes", "What members may hold.", ["memory"], memory.capacity._asdict()),
            (CounterMetricFamily, "requests", "Requests, by where their member was.", ["tier"], members.requests),
            (CounterMetricFamily, "loads", "Loads, by where the member was.", ["tier"], members.loads),
            (CounterMetricFamily, "evictions", "Evictions, by where the member went.", ["tier"], memory.evictions),
            (CounterMetricFamily, "reload_seconds", "Time spent on loading again.", [], {"": members.reload_seconds}),
        ):
            family = kind(_PREFIX + name, meaning, labels=["model_pool", *label])
            for key, value in values.items():
                family.add_metric([self._pool, str(key)], value)
            yield family

    def _state_of(self, member: Member) -> MemberState:
        failure = self._members.failures.current(member.entry.revision)
        return MemberState(member.entry.id, member.version, member.source, member.gives_embeddings, failure)

    def _poll_sources(self) -> None:
        loaded = self._members.memory.members
        for _ in range(min(_SOURCE_POLLS, len(loaded))):
            self._source_turn += 1
            member = loaded[self._source_turn % len(loaded)]
            if member.model:
                member.source = member.model.weights.poll_source() or member.source
