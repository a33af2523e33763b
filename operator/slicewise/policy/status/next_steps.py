"""Chooses the commands to type next. Conditions, Events, webhooks and `slicewise status` all name the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from slicewise.api import names
from slicewise.api.rollout_status import Awaited, Difference, Phase, RolloutStatus
from slicewise.api.service import Key
from slicewise.api.status import ROLLOUT_REASONS, Role, Status
from slicewise.api.traffic import Traffic
from slicewise.policy.status import rollout_summary

ROUTER = "the router"
# These reasons are normal progress, which needs nobody.
ROUTINE_REASONS = frozenset({"Starting", "Downloading", "Loading", "Warming", "Scaling", "Draining"})
SETTLED_REASONS = frozenset({"Serving", "ScaledToZero"})
_EXPLAINED_BY_THE_LOG = {"ServerFailed", "LivenessProbeFailed", "StartupTimedOut", "DownloadRetrying"}
_FIXED_IN_THE_SPEC = {
    "AdapterMissing",
    "GatewayAPIMissing",
    "GPUsNotOffered",
    "ImagePullFailed",
    "InvalidGPURequest",
    "InvalidPodSpec",
    "InvalidSpec",
    "OutOfMemory",
    "ProfileNotOffered",
    "RevisionLost",
    "RouteRefused",
    "UnknownProfile",
}
_SEPARATOR = "; next, "
# A message has room for one choice between two commands.
_MAX_STEPS_IN_A_MESSAGE = 2


class NextStep(NamedTuple):
    purpose: str
    command: str
    is_aside: bool = False
    """Whether it is only good to know. Conditions and Events leave it out, to stay short."""


@dataclass(frozen=True)
class ServiceCommands:
    """Writes commands about one service."""

    name: str
    flags: Sequence[str] = ()
    """The flags that lead to the service's cluster and namespace, quoted for a shell."""
    traffic: Traffic = field(default_factory=Traffic)

    @classmethod
    def of(cls, key: Key, traffic: Traffic | None = None) -> Self:
        """The reader's context is not known, so these commands always name the namespace."""
        return cls(key.name, [f"-n {key.namespace}"] if key.namespace else [], traffic or Traffic())

    def slicewise(self, verb: str, *options: str) -> str:
        return " ".join(["slicewise", verb, self.name, *options, *self.flags])

    def kubectl(self, *words: str) -> str:
        return " ".join(["kubectl", *words, *self.flags])


def appended(message: str, steps: Sequence[NextStep]) -> str:
    shown = [f"{step.purpose}: {step.command}" for step in steps if not step.is_aside][:_MAX_STEPS_IN_A_MESSAGE]
    return f"{message}{_SEPARATOR}{'; or '.join(shown)}" if shown else message


def removed(message: str) -> str:
    """Undoes `appended`."""
    return message.rsplit(_SEPARATOR, 1)[0]


def for_condition(commands: ServiceCommands, status: Status, reason: str, subject: str | None) -> list[NextStep]:
    """`reason` and `subject` are those of the condition Ready."""
    if reason in SETTLED_REASONS:
        return []
    if reason in ROUTINE_REASONS:
        return [_follow(commands)]
    if reason in ROLLOUT_REASONS and status.rollout:
        return for_rollout(commands, status, status.rollout)
    pool = next((revision.model_pool for revision in status.revisions if revision.name == subject), None)
    step = _for_member(commands, reason, pool) if pool else _for_fault(commands, reason, subject)
    return [step, *_ways_out(commands, status, reason, subject)]


def for_rollout(commands: ServiceCommands, status: Status, rollout: RolloutStatus) -> list[NextStep]:
    abort = NextStep("to roll it back", commands.slicewise("abort"))
    if rollout.phase is Phase.PROMOTED:
        return [] if rollout_summary.has_gone_back(rollout) else [_go_back(commands)]
    if rollout.phase is Phase.ROLLED_BACK:
        return _after_rollback(commands, status, rollout)
    if rollout.phase is Phase.ROLLING_BACK:
        return [_follow(commands)]
    if rollout.phase is not Phase.PAUSED:
        return [_follow(commands), abort._replace(is_aside=True)]
    if rollout.awaiting is Awaited.APPROVAL and rollout.difference is Difference.EMBEDDING_SPACE:
        return [NextStep("to move all traffic at once", commands.slicewise("promote")), abort]
    if rollout_summary.awaits_approval_of_answers(rollout):
        return [_examples(commands), NextStep("to accept them", commands.slicewise("promote")), abort]
    if rollout.awaiting is Awaited.APPROVAL:
        return [NextStep("to approve it", commands.slicewise("promote")), abort]
    if rollout.awaiting is Awaited.PODS:
        return [_describe_pods(commands, rollout.revision), abort]
    return [NextStep("to go on without evidence", commands.slicewise("promote")), abort]


def _after_rollback(commands: ServiceCommands, status: Status, rollout: RolloutStatus) -> list[NextStep]:
    stable = status.revision(Role.STABLE)
    settle = NextStep("to fix or revert the spec", commands.kubectl("edit infsvc", commands.name))
    if status.refresh and stable and stable.refreshes != status.refresh.count:
        # It was the files at model.uri that changed, so there is nothing to revert.
        settle = NextStep("to keep stable", commands.slicewise("abort"))
    steps = [settle, NextStep("to try it again", commands.slicewise("retry"))]
    has_examples = status.replay and status.replay.run and rollout_summary.has_different_answers(rollout)
    return [_examples(commands)._replace(is_aside=True), *steps] if has_examples else steps


def _for_fault(commands: ServiceCommands, reason: str, subject: str | None) -> NextStep:
    if reason == "KeysMissing":
        key = "--from-literal=key=$(openssl rand -hex 16)"
        secret = commands.traffic.api_key_secret_name
        return NextStep("to make a key", commands.kubectl(f"create secret generic {secret}", key))
    if reason == "CertificateMissing" and (tls := commands.traffic.tls):
        files = "--cert=tls.crt --key=tls.key"
        return NextStep("to add a certificate", commands.kubectl("create secret tls", tls.secret_name, files))
    if reason in ("CertificateInvalid", "RenewalRefused") and (tls := commands.traffic.tls):
        return NextStep("to see the Secret", commands.kubectl("describe secret", tls.secret_name))
    if reason in ("ClaimMissing", "ClaimNotBound"):
        return NextStep("to see the claims", commands.kubectl("describe pvc"))
    if reason in ("PodsRefused", "Forbidden"):
        return NextStep("to see the namespace's rules", commands.kubectl("describe resourcequota,limitrange"))
    if reason in _FIXED_IN_THE_SPEC and subject != ROUTER:
        return NextStep("to fix the spec", commands.kubectl("edit infsvc", commands.name))
    if reason == "RequestFileUnavailable":
        selector = f"-l {names.SERVICE_LABEL}={commands.name},{names.COMPONENT_LABEL}={names.REQUEST_FILE_COMPONENT}"
        return NextStep("to see that pod", commands.kubectl("describe deployments,pods", selector))
    if subject is None:  # A Gateway gives reasons of its own.
        return NextStep("to see the route", commands.kubectl("describe httproute", commands.name))
    if reason in _EXPLAINED_BY_THE_LOG:
        return NextStep("to read the log", commands.kubectl("logs --tail=50", _selector(subject)))
    return _describe_pods(commands, subject)


def _for_member(commands: ServiceCommands, reason: str, pool: str) -> NextStep:
    if reason == "SetAside":
        return NextStep("to read the log", commands.kubectl("logs --tail=50", f"-l {names.MODEL_POOL_LABEL}={pool}"))
    return NextStep("to see the pools", commands.kubectl("get modelpools -o wide"))


def _ways_out(commands: ServiceCommands, status: Status, reason: str, subject: str | None) -> list[NextStep]:
    """Returns the command that gets rid of a faulty revision, if there is one."""
    role = next((revision.role for revision in status.revisions if revision.name == subject), None)
    if role is Role.CANARY and status.rollout and status.rollout.phase is not Phase.ROLLING_BACK:
        return [NextStep("to roll it back", commands.slicewise("abort"))]
    is_server_at_fault = reason in _EXPLAINED_BY_THE_LOG or reason in ("OutOfMemory", "SetAside")
    return [_go_back(commands)] if role is Role.STABLE and is_server_at_fault and status.good_revisions else []


def _follow(commands: ServiceCommands) -> NextStep:
    return NextStep("to follow it", commands.slicewise("status", "--watch"))


def _examples(commands: ServiceCommands) -> NextStep:
    return NextStep("to see the answers", commands.slicewise("status", "--examples"))


def _go_back(commands: ServiceCommands) -> NextStep:
    return NextStep("to go back", commands.slicewise("rollback"))


def _describe_pods(commands: ServiceCommands, subject: str) -> NextStep:
    return NextStep("to see why", commands.kubectl("describe pods", _selector(subject)))


def _selector(subject: str) -> str:
    if subject == ROUTER:
        return f"-l {names.COMPONENT_LABEL}={names.ROUTER_COMPONENT}"
    return f"-l {names.REVISION_LABEL}={subject}"
