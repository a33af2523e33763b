import random
from dataclasses import replace

import pytest

from slicewise.api.spec import Gates
from slicewise.policy.gates import Finding, judge
from slicewise.policy.observed import Unknown
from tests.support.world import traffic, traffic_of


def finding(stable, canary):
    return judge(Gates(), {"old": stable, "new": canary}, "old", "new", 95).finding


@pytest.mark.parametrize(
    ("stable", "canary", "expected"),
    [
        (traffic(900), traffic(100), Finding.PASSED),
        (traffic(900), replace(traffic(100), oldest_seconds=20), Finding.SUSPECT),
        (traffic(900, seconds=15), replace(traffic(100, seconds=15), oldest_seconds=20), Finding.PASSED),
        (traffic(900), traffic(0), Finding.TOO_FEW),
        (traffic(900), traffic(3), Finding.TOO_FEW),
        (traffic(0), traffic(100), Finding.TOO_FEW),
        (traffic(900), traffic(failed=10), Finding.FAILED),
        (traffic(900), traffic(rejected=10), Finding.FAILED),
        (traffic(900), traffic(98, failed=2), Finding.SUSPECT),
        (traffic(0), traffic(failed=3), Finding.SUSPECT),
        (traffic(failed=900), traffic(failed=100), Finding.SUSPECT),
        (traffic(700, failed=300), traffic(70, failed=30), Finding.PASSED),
        (traffic(700, rejected=300), traffic(70, rejected=30), Finding.PASSED),
        (traffic(900), traffic(100, seconds=0.1), Finding.FAILED),
        (traffic(900, seconds=0.001), traffic(100, seconds=0.003), Finding.PASSED),
        (traffic(900), traffic(100, seconds=500), Finding.FAILED),
    ],
)
def test_findings(stable, canary, expected):
    assert finding(stable, canary) is expected


@pytest.mark.parametrize("measured", [Unknown("down"), {}, {"old": traffic(900)}])
def test_missing_metrics_never_pass(measured):
    assert judge(Gates(), measured, "old", "new", 95).finding is Finding.UNMEASURED


def test_a_twin_of_stable_is_not_failed_by_noise():
    generator = random.Random(1)

    def sample(requests):
        failed = sum(generator.random() < 0.02 for _ in range(requests))
        return traffic_of([generator.lognormvariate(-3, 1) for _ in range(requests - failed)], failed)

    assert Finding.FAILED not in {finding(sample(500), sample(80)) for _ in range(200)}
