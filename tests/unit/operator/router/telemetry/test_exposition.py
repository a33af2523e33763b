from prometheus_client.parser import text_string_to_metric_families

from slicewise.router.telemetry import exposition
from slicewise.router.telemetry.meter import Meter
from slicewise.shared import metrics


def scrape(meters):
    text = b"".join(family.text() for family in exposition.families("team", meters)).decode()
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families)
    return [sample for family in families for sample in family.samples]


def buckets(samples, model):
    name = f"{metrics.LATENCY}_bucket"
    return [each.value for each in samples if each.name == name and each.labels[metrics.MODEL] == model]


def test_services_with_equal_counts_keep_their_own_labels_and_later_requests_are_seen():
    meters = [Meter("a"), Meter("b")]
    for meter in meters:
        meter.track_revisions([f"{meter.model}-1"], [f"{meter.model}-1"])
    zeros = [0] * (len(metrics.LATENCY_BUCKETS) + 1)
    before = scrape(meters)
    assert buckets(before, "a") == buckets(before, "b") == zeros

    meters[1].revisions["b-1"].latencies[1] = 2
    meters[1].revisions["b-1"].latencies[-1] = 1
    after = scrape(meters)
    assert buckets(after, "a") == zeros
    assert buckets(after, "b") == [0, *[2] * (len(zeros) - 2), 3]
    assert [each.value for each in after if each.name == f"{metrics.LATENCY}_count"] == [0, 3]
