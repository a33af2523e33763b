"""Does kube-proxy's work: each connection to a Service's address goes to one of its ready pods."""

import asyncio
import logging
import random
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from functools import partial

from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.local.agent.pod import PodRunner
from slicewise.local.agent.probes import port_number
from slicewise.shared.pods import is_present

log = logging.getLogger(__name__)

Address = tuple[str, int]


class ServiceProxy:
    def __init__(self, pods: Collection[PodRunner]) -> None:
        """`pods` is a live view of the running pods."""
        self._pods = pods
        self._services: dict[Key, Json] = {}
        self._ports: dict[Address, tuple[Json, Json]] = {}
        self._servers: dict[Address, asyncio.Server | None] = {}

    def resolve(self, service: Key) -> str | None:
        return self._services[service]["spec"]["clusterIP"] if service in self._services else None

    def resolve_pod(self, pod: Key) -> str | None:
        """A headless Service gives a StatefulSet's pods their names."""
        sandboxes = (runner.sandbox for runner in self._pods)
        return next((each.address for each in sandboxes if Key.of(each.pod) == pod and is_present(each.pod)), None)

    async def follow(self, services: Iterable[Json]) -> None:
        self._services = {
            Key.of(service): service
            for service in services
            if service["spec"].get("selector") and service["spec"].get("clusterIP", "").startswith("127.")
        }
        self._ports = {
            (service["spec"]["clusterIP"], port["port"]): (service, port)
            for service in self._services.values()
            for port in service["spec"]["ports"]
        }
        for address in self._servers.keys() - self._ports.keys():
            if server := self._servers.pop(address):
                server.close()
        for address in self._ports.keys() - self._servers.keys():
            try:
                self._servers[address] = await asyncio.start_server(partial(self._forward, address), *address)
            except OSError as error:
                self._servers[address] = None
                log.warning("cannot forward %s:%d: %s", *address, error)

    def _backends(self, address: Address) -> list[Address]:
        if address not in self._ports:
            return []
        service, port = self._ports[address]
        backends = []
        for runner in self._pods:
            metadata = runner.sandbox.pod["metadata"]
            is_selected = service["spec"]["selector"].items() <= metadata.get("labels", {}).items()
            if runner.is_serving and is_selected and metadata["namespace"] == service["metadata"]["namespace"]:
                backends.append((runner.sandbox.address, port_number(runner.sandbox.container, port["targetPort"])))
        return [(host, number) for host, number in backends if number]

    async def _forward(self, address: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            if backends := self._backends(address):
                pod_reader, pod_writer = await asyncio.open_connection(*random.choice(backends))
                await asyncio.gather(_pipe(reader, pod_writer), _pipe(pod_reader, writer))


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
