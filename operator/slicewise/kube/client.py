"""A Kubernetes client that speaks plain dicts, since the library's typed models take twenty times as long to parse."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
from kubernetes.aio import client
from kubernetes.aio.client.rest import RESTResponse

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.service import Key
from slicewise.kube.credentials import load_credentials

_TIMEOUT_SECONDS = 30
# A page of this many whole pods takes a few megabytes, and is parsed without holding up the event loop for long.
_PAGE_SIZE = 250
# The API server ends each watch on time. One that stays open this many times as long has gone silent.
_WATCH_TIMEOUT_FACTOR = 1.2
# Server-side apply answers a field that is not in the schema with status 500, and only these words tell it apart.
_UNKNOWN_FIELD = "failed to create typed patch object"


class Kind(NamedTuple):
    """A type of resource, as the API server's paths name it."""

    api_version: str
    plural: str

    def path(self, namespace: str = "", name: str = "") -> str:
        parts = [
            f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}",
            namespace and f"namespaces/{namespace}",
            self.plural,
            name,
        ]
        return "/".join(filter(None, parts))

    @classmethod
    def of(cls, body: Json) -> "Kind":
        plural = re.sub("sss$", "sses", re.sub("cys$", "cies", body["kind"].lower() + "s"))
        return cls(body["apiVersion"], plural)


INFERENCE_SERVICES = Kind(names.API_VERSION, names.PLURAL)
GPU_POOLS = Kind(names.API_VERSION, names.POOL_PLURAL)
MODEL_POOLS = Kind(names.API_VERSION, names.MODEL_POOL_PLURAL)
CLUSTER_ROLES = Kind("rbac.authorization.k8s.io/v1", "clusterroles")
CONFIG_MAPS = Kind("v1", "configmaps")
CONTROLLER_REVISIONS = Kind("apps/v1", "controllerrevisions")
DEPLOYMENTS = Kind("apps/v1", "deployments")
DISRUPTION_BUDGETS = Kind("policy/v1", "poddisruptionbudgets")
EVENTS = Kind("v1", "events")
HTTP_ROUTES = Kind("gateway.networking.k8s.io/v1", "httproutes")
LEADER_WORKER_SETS = Kind("leaderworkerset.x-k8s.io/v1", "leaderworkersets")
LEASES = Kind("coordination.k8s.io/v1", "leases")
LIMIT_RANGES = Kind("v1", "limitranges")
LOCAL_QUEUES = Kind("kueue.x-k8s.io/v1beta2", "localqueues")
NAMESPACES = Kind("v1", "namespaces")
NETWORK_POLICIES = Kind("networking.k8s.io/v1", "networkpolicies")
NODES = Kind("v1", "nodes")
PODS = Kind("v1", "pods")
RESOURCE_CLAIMS = Kind("resource.k8s.io/v1", "resourceclaims")
RESOURCE_CLAIM_TEMPLATES = Kind("resource.k8s.io/v1", "resourceclaimtemplates")
RESOURCE_SLICES = Kind("resource.k8s.io/v1", "resourceslices")
RESOURCE_QUOTAS = Kind("v1", "resourcequotas")
ROLE_BINDINGS = Kind("rbac.authorization.k8s.io/v1", "rolebindings")
SERVICE_ACCOUNTS = Kind("v1", "serviceaccounts")
SERVICES = Kind("v1", "services")
WORKLOADS = (DEPLOYMENTS, LEADER_WORKER_SETS)


class ApiError(Exception):
    """The API server refused a request or, with status 0, could not be reached."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.is_invalid = status in (400, 422) or _UNKNOWN_FIELD in message
        """Whether the object that was sent is at fault, so that sending it again cannot help."""


class Kubernetes:
    def __init__(self, api: client.ApiClient) -> None:
        self._api = api
        self.on_write: Callable[[], None] = lambda: None

    @classmethod
    @asynccontextmanager
    async def connect(cls, kubeconfig: str | None = None, context: str | None = None) -> AsyncIterator["Kubernetes"]:
        configuration = await load_credentials(kubeconfig, context)
        # Each watch holds a connection. With a limit, the watches of a few namespaces would leave none for requests.
        configuration.connection_pool_maxsize = 0
        async with client.ApiClient(configuration) as api:
            yield cls(api)

    async def get(self, kind: Kind, key: Key) -> Json | None:
        try:
            return await self.request("GET", kind.path(*key))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def find(
        self, kind: Kind, namespace: str = "", keep: Callable[[Json], object] | None = None, **selectors: str
    ) -> list[Json]:
        """Lists the objects that match the selectors and, if it is given, `keep`."""
        pages = self.pages(kind, namespace, **selectors)
        return [each async for page in pages for each in filter(keep, page["items"])]

    async def pages(self, kind: Kind, namespace: str = "", **selectors: str) -> AsyncIterator[Json]:
        query = selectors | {"limit": str(_PAGE_SIZE)}
        while True:
            page = await self.request("GET", kind.path(namespace), query=query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def watch(self, kind: Kind, namespace: str, query: dict[str, str], seconds: int) -> AsyncGenerator[Json]:
        """Yields events and bookmarks for that many seconds. An ERROR event is raised as an ApiError."""
        query = query | {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        try:
            reply = await self._send("GET", kind.path(namespace), query, seconds * _WATCH_TIMEOUT_FACTOR)
            async with reply.response as response:
                if response.status >= 400:
                    raise ApiError(response.status, response.reason)
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"].get("code", 0), event["object"].get("message", ""))
                    yield event
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ApiError(0, f"cannot reach the API server: {error!r}") from error

    async def create(self, body: Json) -> Json:
        return await self.request("POST", Kind.of(body).path(body["metadata"].get("namespace", "")), body)

    async def replace(self, body: Json, subresource: str = "") -> Json:
        """Fails with 409 unless the body's resourceVersion is the latest."""
        path = f"{Kind.of(body).path(*Key.of(body))}/{subresource}".rstrip("/")
        return await self.request("PUT", path, body, query={"fieldManager": names.MANAGER})

    async def apply(self, body: Json) -> Json:
        query = {"fieldManager": names.MANAGER, "force": "true"}
        path = Kind.of(body).path(*Key.of(body))
        return await self.request("PATCH", path, body, query, "application/apply-patch+yaml")

    async def merge(self, path: str, patch: Json) -> Json:
        return await self.request("PATCH", path, patch, content_type="application/merge-patch+json")

    async def delete(self, kind: Kind, body: Json, **options: Any) -> None:
        """Deletes the object with this uid, and never a successor with its name. It may be gone already."""
        options["preconditions"] = {"uid": body["metadata"]["uid"]}
        try:
            await self.request("DELETE", kind.path(*Key.of(body)), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def evict(self, pod: Json, **options: Any) -> None:
        """Fails with 429 while a disruption budget forbids it."""
        key = Key.of(pod)
        options["preconditions"] = {"uid": pod["metadata"]["uid"]}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": key._asdict(), "deleteOptions": options}
        await self.request("POST", f"{PODS.path(*key)}/eviction", eviction)

    async def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        if method != "GET" and not path.startswith(f"/apis/{LEASES.api_version}"):
            self.on_write()
        try:
            response = await self._send(method, path, query or {}, _TIMEOUT_SECONDS, body, content_type)
            text = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"cannot reach the API server: {error!r}") from error
        try:
            reply: Json = json.loads(text)
        except ValueError:
            raise ApiError(response.status, text[:200].decode(errors="replace")) from None
        if response.status >= 400:
            raise ApiError(response.status, reply.get("message", response.reason))
        return reply

    async def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        timeout_seconds: float,
        body: Json | None = None,
        content_type: str = "application/json",
    ) -> RESTResponse:
        """The library looks up the token for each request, and so picks up one that has been rotated."""
        prepared = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        return await self._api.call_api(*prepared, _request_timeout=timeout_seconds)
