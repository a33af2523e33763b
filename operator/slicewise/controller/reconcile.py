"""A reconcile: observe, plan, render, apply, write status."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from pydantic import ValidationError

from slicewise.api.pods import is_leaving
from slicewise.api.schema import Json
from slicewise.api.service import InferenceService, Key
from slicewise.api.status import Revision, Status
from slicewise.api.template import Template
from slicewise.api.validation import explain
from slicewise.clients.kubernetes import DEPLOYMENTS, INFERENCE_SERVICES, ApiError
from slicewise.controller.cache import Cache, router_key
from slicewise.controller.observe import Observer
from slicewise.controller.writer import Writer
from slicewise.manifests import model, router
from slicewise.policy import conditions, gpus
from slicewise.policy.observed import Problem, Severity
from slicewise.policy.plan import plan


def _refusal(error: ApiError, what: str) -> Problem:
    """A refusal that belongs in a status. Any other error is raised, to be retried."""
    if error.status == 403:
        return Problem("Forbidden", f"the API server refused {what}: {error}")
    # Server-side apply answers 500 to a field that is not in the schema.
    if error.status in (400, 422) or "failed to create typed patch object" in str(error):
        return Problem("InvalidPodSpec", f"the API server refused {what}: {error}", Severity.FATAL)
    raise error


@dataclass(frozen=True)
class Reconciler:
    cache: Cache
    observer: Observer
    writer: Writer
    router_settings: router.RouterSettings
    _router_refusals: dict[str, Problem] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> None:
        if key == router_key(key.namespace):
            await self._router(key.namespace)
        elif (body := self.cache.get(INFERENCE_SERVICES, key)) and not is_leaving(body):
            await self._service(body, datetime.now(UTC).replace(microsecond=0))

    async def _service(self, body: Json, now: datetime) -> None:
        try:
            service = InferenceService.model_validate(body)
        except ValidationError as error:
            before = Status.model_validate(body.get("status", {}))
            faults = "; ".join(map(str, explain(error)))
            after = conditions.unreadable(before, faults, body["metadata"]["generation"], now)
            await self.writer.report(body, before, after, now)
            return

        observed = await self.observer.observe(service, now)
        if refusal := self._router_refusals.get(service.metadata.namespace):
            observed = replace(observed, router=replace(observed.router, problem=refusal))
        decided = plan(service, observed, now)
        refused = {
            revision.name: replace(observed.workload(revision.name), problem=problem)
            for revision in decided.status.revisions
            if (problem := await self._deploy(service, revision))
        }
        if refused:
            decided = plan(service, replace(observed, workloads={**observed.workloads, **refused}), now)
        # The status write fails if the spec has changed meanwhile, perhaps back to a revision that is draining.
        await self.writer.report(body, service.status, decided.status, now)
        for name in decided.delete:
            await self.writer.delete_deployment(Key(service.metadata.namespace, name))

    async def _deploy(self, service: InferenceService, revision: Revision) -> Problem | None:
        is_new = self.cache.get(DEPLOYMENTS, Key(service.metadata.namespace, revision.name)) is None
        if is_new and (refusal := gpus.refusal(Template.model_validate(revision.template), self.observer.offered())):
            return refusal
        try:
            await self.writer.ensure(model.deployment(service.metadata, revision))
        except ApiError as error:
            return _refusal(error, "its Deployment")
        return None

    async def _router(self, namespace: str) -> None:
        bodies = (self.cache.get(INFERENCE_SERVICES, key) for key in self.cache.keys(INFERENCE_SERVICES, namespace))
        owners = {body["metadata"]["name"]: body["metadata"]["uid"] for body in bodies if body and not is_leaving(body)}
        try:
            if owners:
                account = await self.writer.ensure(router.service_account(namespace, owners))
                for manifest in router.dependents(namespace, account["metadata"]["uid"], self.router_settings):
                    await self.writer.ensure(manifest)
        except ApiError as error:
            self._router_refusals[namespace] = _refusal(error, "one of its objects")
            raise
        self._router_refusals.pop(namespace, None)
