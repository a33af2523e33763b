"""Judging a canary against stable. docs/rollouts.md states each test."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from slicewise.api.spec import Gates
from slicewise.policy import statistics
from slicewise.policy.observed import Traffic, Unknown

MIN_SUCCESSES = 50
_NOISE_SECONDS = 0.005
_HANG_SECONDS = 2
# Wide, because the gates are looked at again on every tick and a false alarm costs a release.
_Z = 3.0


class Finding(IntEnum):
    """In order of precedence: the highest finding of any gate is the verdict."""

    PASSED = 1
    TOO_FEW = 2
    UNMEASURED = 3
    SUSPECT = 4
    FAILED = 5


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    evidence: str


def judge(
    gates: Gates, traffic: Mapping[str, Traffic] | Unknown, stable: str, canary: str, percentile: float
) -> Verdict:
    if isinstance(traffic, Unknown):
        return Verdict(Finding.UNMEASURED, f"metrics are unknown: {traffic.reason}")
    if stable not in traffic or canary not in traffic:
        return Verdict(Finding.UNMEASURED, "metrics are unknown: Prometheus has no samples of this step yet")
    old, new = traffic[stable], traffic[canary]
    verdicts = [
        _share_gate("failed", gates, (old.failed, old.requests), (new.failed, new.requests)),
        _share_gate("rejected", gates, (old.rejected, old.requests), (new.rejected, new.requests)),
        _latency_gate(gates, percentile, old, new),
        _hang_gate(old, new),
    ]
    worst = max(verdict.finding for verdict in verdicts)
    return Verdict(worst, "; ".join(each.evidence for each in verdicts if each.finding is worst and each.evidence))


def _share_gate(what: str, gates: Gates, old: tuple[float, float], new: tuple[float, float]) -> Verdict:
    if new[1] < 1:
        return Verdict(Finding.TOO_FEW, "")
    if old[1] < 1:
        finding = Finding.SUSPECT if new[0] else Finding.TOO_FEW
        return Verdict(finding, f"{new[0]:.0f} {what}, and stable has had no request" if new[0] else "")
    stable, canary = statistics.share(*old, _Z), statistics.share(*new, _Z)
    rise = statistics.difference(canary, stable)
    evidence = f"{canary.estimate:.1%} of {new[1]:.0f} requests {what}, against {stable.estimate:.1%} on stable"
    return _verdict(rise.low, rise.estimate, gates.max_error_increase, evidence)


def _latency_gate(gates: Gates, percentile: float, old: Traffic, new: Traffic) -> Verdict:
    counts = [side.latency[-1][1] if side.latency else 0 for side in (new, old)]
    if min(counts) < MIN_SUCCESSES:
        have = f"the canary has {counts[0]:.0f} and stable {counts[1]:.0f}"
        # If everything fails on both sides, the canary is no worse, but nothing speaks for it either.
        finding = Finding.SUSPECT if new.requests and not new.ok else Finding.TOO_FEW
        return Verdict(finding, f"each side needs {MIN_SUCCESSES} successful requests; {have}")
    stable, canary = (statistics.quantile(side.latency, percentile / 100, _Z) for side in (old, new))

    def excess(slow: float, fast: float) -> float:
        return slow - max(fast * (1 + gates.max_slowdown), fast + _NOISE_SECONDS)

    evidence = (
        f"p{percentile:g} latency {canary.estimate * 1000:.0f} ms, against {stable.estimate * 1000:.0f} ms on stable"
    )
    return _verdict(excess(canary.low, stable.high), excess(canary.estimate, stable.estimate), 0, evidence)


def _hang_gate(old: Traffic, new: Traffic) -> Verdict:
    """A request that hangs is counted only when it times out, and a short step could be over by then."""
    slowest = next((bound for bound, count in old.latency if count >= old.latency[-1][1]), 0)
    if new.oldest_seconds > max(_HANG_SECONDS, 3 * max(slowest, old.oldest_seconds)):
        return Verdict(Finding.SUSPECT, f"a request has been waiting on the canary for {new.oldest_seconds:.0f} s")
    return Verdict(Finding.PASSED, "")


def _verdict(at_least: float, estimate: float, limit: float, evidence: str) -> Verdict:
    if at_least > limit:
        return Verdict(Finding.FAILED, evidence)
    return Verdict(Finding.SUSPECT if estimate > limit else Finding.PASSED, evidence)
