"""Chooses the requests and limits that a namespace's ResourceQuotas and LimitRanges admit.

Only amounts that the user left open are chosen, and only where the usual default would be refused or would crowd the
namespace's other pods out.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from slicewise.api.schema import Json
from slicewise.api.template import Resources

_UNBOUNDED = Decimal("Infinity")
_DISK = "ephemeral-storage"
# A limit that a pod always has is lowered only if two such pods would take over half of the quota.
_MAX_QUOTA_SHARE = Decimal("0.25")


class Needs(NamedTuple):
    """What a kind of pod asks for when nothing else is said."""

    defaults: Resources
    spare_limits: Mapping[str, str]
    """The limits to state if the namespace insists on one."""
    quota_share: Decimal
    """The most of a quota that one pod takes by default."""
    pod_share: Decimal = Decimal(1)
    """The container's part of what a LimitRange allows a whole pod."""

    def beside(self, sidecar: "Needs") -> "Needs":
        """Returns the needs of a container that leaves a sidecar its shares."""
        return self._replace(
            quota_share=self.quota_share - sidecar.quota_share, pod_share=self.pod_share - sidecar.pod_share
        )


class _Bounds(NamedTuple):
    """What a namespace says of one resource."""

    least: Decimal
    most: Decimal
    ratio: Decimal
    """The highest limit, as a multiple of the request."""
    default_limit: Decimal | None
    request_quota: Decimal
    limit_quota: Decimal


@dataclass(frozen=True)
class NamespaceRules:
    """What a namespace demands of its pods."""

    quotas: Sequence[Json] = ()
    limit_ranges: Sequence[Json] = ()
    assigns_ids: bool = False
    """Whether it gives pods their user and volume group, as on OpenShift."""
    is_privileged: bool = False
    """Whether an administrator has labelled it with the Pod Security level `privileged`."""
    queues: Sequence[str] = ()
    """The names of its LocalQueues, where Kueue is installed."""

    def fit(self, written: Resources, needs: Needs, priority_class: str | None = None) -> Resources | None:
        """Returns the amounts to put in place of the defaults, or None if the defaults will do."""
        requests: dict[str, str] = {}
        limits: dict[str, str] = {}
        for name in ("cpu", "memory", _DISK):
            if name in written.limits:  # Kubernetes takes it for the request too, unless that is written.
                continue
            request, limit = _fit(name, self._bounds(name, priority_class, needs.pod_share), written, needs)
            if name not in written.requests and request != _amount(needs.defaults.requests, name, 0):
                requests[name] = _text(name, request)
            if limit is not None and limit != _amount(needs.defaults.limits, name, 0):
                limits[name] = _text(name, limit)
        return Resources(requests=requests, limits=limits) if requests or limits else None

    def _bounds(self, name: str, priority_class: str | None, pod_share: Decimal) -> _Bounds:
        ranges = [item for each in self.limit_ranges for item in each["spec"].get("limits") or ()]
        ranges = [item for item in ranges if item["type"] in ("Container", "Pod")]
        quotas = [each["spec"] for each in self.quotas if _covers(each["spec"], priority_class)]

        def lowest(holders: Iterable[Json], field: str, *keys: str) -> Decimal:
            return min(_amounts(holders, field, keys), default=_UNBOUNDED)

        def for_container(field: str) -> Iterator[Decimal]:
            for item in ranges:
                share = pod_share if item["type"] == "Pod" else 1
                yield from (amount * share for amount in _amounts([item], field, [name]))

        return _Bounds(
            least=_rounded_up(name, max(for_container("min"), default=Decimal(0))),
            most=min(for_container("max"), default=_UNBOUNDED),
            ratio=lowest(ranges, "maxLimitRequestRatio", name),
            default_limit=min(_amounts(ranges, "default", [name]), default=None),
            request_quota=lowest(quotas, "hard", name, f"requests.{name}"),
            limit_quota=lowest(quotas, "hard", f"limits.{name}"),
        )


def _fit(name: str, bounds: _Bounds, written: Resources, needs: Needs) -> tuple[Decimal, Decimal | None]:
    """Returns the request, and the limit unless the pod can go without or take the namespace's default."""
    limit_share = bounds.limit_quota * needs.quota_share
    request = _amount(written.requests, name, 0)
    if name not in written.requests:
        if name not in needs.defaults.requests:
            return request, None
        ceiling = min(bounds.most, limit_share, bounds.request_quota * needs.quota_share)
        request = max(_rounded(name, min(_amount(needs.defaults.requests, name, 0), ceiling)), bounds.least)

    if name in needs.defaults.limits:
        limit = min(_amount(needs.defaults.limits, name, 0), bounds.limit_quota * _MAX_QUOTA_SHARE)
    elif _needs_own_limit(name, bounds, request, limit_share):
        limit = min(_amount(needs.spare_limits, name, request), limit_share)
    else:
        return request, None
    limit = _rounded(name, max(min(limit, bounds.most), request))

    if bounds.ratio.is_finite() and limit > request * bounds.ratio:
        if name in written.requests:
            return request, max(request, _rounded(name, request * bounds.ratio))
        request = _rounded_up(name, limit / bounds.ratio)
    return min(request, limit), limit


def _needs_own_limit(name: str, bounds: _Bounds, request: Decimal, limit_share: Decimal) -> bool:
    if bounds.default_limit is not None:
        highest = request * bounds.ratio if bounds.ratio.is_finite() else _UNBOUNDED
        return not request <= bounds.default_limit <= min(highest, limit_share, bounds.most)
    # A quota insists on a stated limit only for CPU and memory.
    return bounds.most.is_finite() or bounds.ratio.is_finite() or (bounds.limit_quota.is_finite() and name != _DISK)


def _covers(quota: Json, priority_class: str | None) -> bool:
    """Whether a quota's scopes take in a pod that has requests and no deadline."""
    scopes = [{"scopeName": name, "operator": "Exists"} for name in quota.get("scopes", ())]
    scopes += quota.get("scopeSelector", {}).get("matchExpressions", ())

    def matches(scope: Json) -> bool:
        if scope["scopeName"] != "PriorityClass":
            return scope["scopeName"] in ("NotTerminating", "NotBestEffort")
        is_met = priority_class in scope["values"] if scope.get("values") else priority_class is not None
        return is_met == (scope["operator"] in ("In", "Exists"))

    return all(map(matches, scopes))


def _amounts(holders: Iterable[Json], field: str, keys: Sequence[str]) -> Iterator[Decimal]:
    return (parse_quantity(each[field][key]) for each in holders for key in keys if key in each.get(field, {}))


def _amount(amounts: Mapping[str, str], name: str, default: Decimal | int) -> Decimal:
    return Decimal(parse_quantity(amounts.get(name, default)))


def _unit(name: str) -> Decimal:
    return Decimal("0.001") if name == "cpu" else Decimal(1)


def _rounded(name: str, amount: Decimal) -> Decimal:
    return math.floor(amount / _unit(name)) * _unit(name)


def _rounded_up(name: str, amount: Decimal) -> Decimal:
    return math.ceil(amount / _unit(name)) * _unit(name)


def _text(name: str, amount: Decimal) -> str:
    units = math.floor(amount / _unit(name))
    if name == "cpu":
        return f"{units}m"
    return str(units) if units % 2**20 else f"{units // 2**20}Mi"
