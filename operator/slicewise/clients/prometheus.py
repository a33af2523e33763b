"""PromQL, without blocking the event loop and without ever returning a value that is not a number."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import requests
from prometheus_api_client import PrometheusApiClientException, PrometheusConnect
from urllib3.util import Retry


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class PrometheusError(Exception):
    """Its text stays the same for as long as the fault does, so it can go into a status."""


class Prometheus:
    def __init__(self, url: str, timeout: int = 5) -> None:
        self._connection = PrometheusConnect(url.rstrip("/"), retry=Retry(total=0), timeout=timeout)
        self._threads = ThreadPoolExecutor(4, thread_name_prefix="prometheus")

    async def query(self, promql: str) -> list[Sample]:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._query, promql)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._connection.close()

    def _query(self, promql: str) -> list[Sample]:
        try:
            rows = self._connection.custom_query(promql)
            samples = [Sample(row["metric"], float(row["value"][1])) for row in rows]
        except PrometheusApiClientException as error:
            raise PrometheusError(f"Prometheus answered with {str(error).partition(' (')[0]}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise PrometheusError("the reply from Prometheus is not a query result") from error
        except requests.RequestException as error:
            raise PrometheusError("Prometheus cannot be reached, or does not answer in time") from error
        return [sample for sample in samples if math.isfinite(sample.value)]
