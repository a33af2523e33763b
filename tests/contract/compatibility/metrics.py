"""Lists the names, types and labels of the metrics of the operator, the router and the server."""

import asyncio
import inspect
from contextlib import ExitStack, contextmanager
from unittest.mock import MagicMock, patch

from prometheus_client.core import Metric
from prometheus_client.metrics import MetricWrapperBase

from slicewise.controller.main import Operator
from slicewise.router.telemetry import exposition
from slicewise_server.core.metrics import Metrics


@contextmanager
def _families():
    """A scrape omits the labels of a family that has no samples yet, so families are caught as they are made."""
    made = []
    construct = Metric.__init__
    describe = MetricWrapperBase._get_metric

    def constructing(family, *arguments, **options):
        construct(family, *arguments, **options)
        made.append(family)

    def describing(instrument):
        family = describe(instrument)
        family._labelnames = instrument._labelnames
        return family

    with ExitStack() as stack:
        stack.enter_context(patch.object(Metric, "__init__", constructing))
        stack.enter_context(patch.object(MetricWrapperBase, "_get_metric", describing))
        yield made


async def _scrape_operator():
    await Operator(*(MagicMock() for _ in inspect.signature(Operator).parameters)).metrics(None)


def survey():
    with _families() as made:
        asyncio.run(_scrape_operator())
        Metrics("m").exposition()
    routers = {each.name: {"kind": each.kind, "labels": sorted(each.labels)} for each in exposition.families("n", [])}
    return routers | {
        each.name + "_total" * (each.type == "counter"): {"kind": each.type, "labels": sorted(each._labelnames)}
        for each in made
        if each.name.startswith("slicewise_")
    }
