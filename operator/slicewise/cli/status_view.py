"""Lays out the status of services for `slicewise status`."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.text import Text

from slicewise.api.adapter import AdapterStatus
from slicewise.api.experiment import ExperimentStatus
from slicewise.api.rollout_status import Phase, RolloutStatus
from slicewise.api.service import InferenceService
from slicewise.api.status import ROLLOUT_REASONS, ConditionType, Revision
from slicewise.cli import headline
from slicewise.cli.terminal import local_time, printable, table
from slicewise.policy.status import next_steps

_WARNINGS = {
    ConditionType.POD_RESTARTED: "Restarted",
    ConditionType.SCALING_LIMITED: "Scaling is limited",
    ConditionType.PAYLOAD_LOG_FAILING: "Payload log",
    ConditionType.MIXED_WEIGHTS: "Mixed weights",
    ConditionType.FAST_PATH_FALLBACK: "Fast path disabled",
    ConditionType.SOURCE_CHANGED: "New weights",
}
_SHOWN_VERDICTS = 5


def render(services: Iterable[InferenceService], flags: Sequence[str] = ()) -> RenderableType:
    now = datetime.now(UTC)
    return Group(*(part for service in services for part in _parts(service, headline.of(service, flags, now))))


def _parts(service: InferenceService, top: headline.Headline) -> Iterator[RenderableType]:
    status = service.status
    for line in (top.line(), *top.commands()):
        line.no_wrap = True
        line.overflow = "ignore"
        yield line
    if status.revisions:
        yield table(("Revision", "Role", "Traffic", "Ready", "GPU", "Model"), map(_revision, status.revisions))
    ready = status.condition(ConditionType.READY)
    if ready and ready.reason not in ROLLOUT_REASONS | next_steps.SETTLED_REASONS:
        yield _fact(ready.reason, next_steps.removed(ready.message))
    if status.url:
        yield _fact("URL", f"{status.url}/v2/models/{service.metadata.name}")
    if status.scaling:
        yield _fact("Replicas", f"{status.scaling.replicas}, {status.scaling.reason}")
    if startup := next((each.startup for each in status.revisions if each.startup), None):
        phases = ", ".join(f"{name.replace('_', '-')} {seconds:g} s" for name, seconds in startup if seconds)
        yield _fact("Start", f"{startup.total:.1f} s: {phases}")
    if status.sizing:
        yield _fact("GPU", f"{status.sizing.kind}; {status.sizing.reason}")
    for kind, label in _WARNINGS.items():
        if warning := status.condition(kind):
            yield _fact(label, warning.message, "yellow")
    if adapters := status.condition(ConditionType.ADAPTERS_READY):
        yield _fact("Adapters", adapters.message, "" if adapters.status == "True" else "yellow")
        listed = [_adapter(each, service.metadata.name, status.ready_replicas) for each in status.adapters or ()]
        yield table(("Adapter", "Ready", "URI", "Problem"), listed)
    if status.rollout and (status.rollout.phase is not Phase.PROMOTED or status.rollout.watch_until):
        yield from _rollout(status.rollout)
    if status.experiment:
        yield from _experiment(status.experiment)
    if entries := status.history[-_SHOWN_VERDICTS:]:
        rows = [(local_time(each.time), each.revision, each.verdict, each.evidence) for each in entries]
        yield table(("When", "Revision", "Verdict", "Evidence"), rows)
    else:
        yield Text()


def _fact(label: str, text: str, style: str = "") -> Text:
    return Text(printable(f"{label}: {text}"), style=style)


def _revision(revision: Revision) -> Sequence[str]:
    return (
        revision.name,
        f"{revision.role} {revision.variant or ''}".strip(),
        f"{revision.mirror_percent}% mirrored" if revision.mirror_percent else f"{revision.percent}%",
        f"{revision.ready_replicas}/{revision.replicas}",
        _device(revision),
        revision.model_uri or "",
    )


def _adapter(adapter: AdapterStatus, service: str, ready_pods: int) -> Sequence[str]:
    return f"{service}:{adapter.name}", f"{adapter.ready_replicas}/{ready_pods}", adapter.uri, adapter.message or ""


def _device(revision: Revision) -> str:
    device = revision.device
    if device is None:
        return f"pool {revision.model_pool}" if revision.model_pool else "none"
    size = device.kind if device.count == 1 else f"{device.count} {device.kind}"
    nodes = f"on each of {revision.nodes} nodes" if revision.nodes else None
    transport = revision.transport and f"over {revision.transport}"
    return " ".join(filter(None, [size, " or ".join(revision.cards or ()), nodes, transport]))


def _rollout(rollout: RolloutStatus) -> Iterator[RenderableType]:
    if not rollout.phase.is_final:  # The history has the message of one that has ended.
        yield _fact("Rollout", rollout.message)
    stages = {
        "replay": rollout.replay.gates if rollout.replay else [],
        "shadow": [rollout.shadow] if rollout.shadow else [],
        f"step {rollout.step}": rollout.gates,
    }
    if rows := [(stage, gate.name, gate.verdict, gate.message) for stage, gates in stages.items() for gate in gates]:
        yield table(("Stage", "Gate", "Verdict", "Evidence"), rows)


def _experiment(experiment: ExperimentStatus) -> Iterator[RenderableType]:
    yield _fact("Experiment", experiment.message, "red" if experiment.is_split_off else "")
    rows = [
        (
            arm.variant or "spec.model",
            f"{arm.users:,}",
            f"{arm.rated_users:,}",
            "" if arm.mean_reward is None else f"{arm.mean_reward:g}",
            f"{arm.effect.estimate:+g} ({arm.effect.low:+g} to {arm.effect.high:+g})" if arm.effect else "",
        )
        for arm in experiment.arms
    ]
    yield table(("Arm", "Users", "Rated", "Reward", "Effect"), rows)
