"""The chapters of the demo. Each one checks what it claims, so the demo is also an end-to-end test."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from slicewise.api import names
from slicewise.api.rollout_status import Phase, RolloutStatus
from slicewise.api.service import InferenceService
from slicewise.api.status import ConditionType, Role, Status
from slicewise.cli import headline
from slicewise.cli.demo import models
from slicewise.cli.demo.model_pool import ModelPoolChapter
from slicewise.cli.demo.narrator import Narrator, expect
from slicewise.cli.demo.traffic import SENTENCES, DemoClients
from slicewise.local.errors import ClusterError
from slicewise.local.kubectl import Kubectl
from slicewise.shared import nvidia

_NAME = "sentiment"
_PROFILE = "1g.10gb"
_LARGER_PROFILE = "4g.40gb"
# The waits are seconds long here, where production would use minutes.
_SPEC = {
    "gpu": {"profile": _PROFILE},
    "slo": {"latency": "300ms"},
    "scaling": {"maxReplicas": 3, "scaleDownAfter": "10s"},
}
_H100_POOL = {"mode": "Apply", "nodeSelector": {"nvidia.com/mig.capable": "true"}}
# The margins are wide so that few requests decide, and because pods that share this machine's cores have noisy latency.
_CANARY = {"steps": [{"percent": 50, "hold": "10s"}], "gates": {"maxErrorIncrease": 0.05, "maxSlowdown": 2}}


@dataclass(frozen=True)
class DemoChapters:
    kubectl: Kubectl
    narrator: Narrator
    weights: Path
    versions_folder: Path

    def run(self) -> None:
        clients = self._serve()
        self._scale(clients)
        self._stop_by_replay(clients)
        self._promote(clients)
        self._go_back(clients)
        self._repartition(clients)
        ModelPoolChapter(self.kubectl, self.narrator, self.versions_folder / "toys").run()

    def _serve(self) -> DemoClients:
        self.narrator.chapter(f"1. Serve DistilBERT on a {_PROFILE} slice")
        self._apply(models.URI)
        status = self._wait("the service to be ready", lambda status: _holds(status, ConditionType.READY))
        (pod,) = self.kubectl.get("pods", f"--selector={status.selector}")["items"]
        granted = pod["spec"]["containers"][0]["resources"]["limits"]
        expect(granted == {nvidia.slice_resource(_PROFILE): "1"}, f"the pod was given {granted}")
        self.narrator.success(f"Ready at {status.url}, on one slice of the node {pod['spec']['nodeName']}")
        clients = DemoClients(str(status.url), _NAME)
        self._classify(clients)
        return clients

    def _scale(self, clients: DemoClients) -> None:
        self.narrator.chapter("2. Load adds replicas, and quiet removes them")
        with clients.sending(48) as replies:
            status = self._wait("three replicas", lambda status: status.ready_replicas == 3)
        self.narrator.success(f"3 replicas: {status.scaling and status.scaling.reason}")
        expect(not _failures(replies), f"{_failures(replies)} requests failed while scaling")
        status = self._wait("one replica", lambda status: status.replicas == 1)
        self.narrator.success(f"1 replica: {status.scaling and status.scaling.reason}")

    def _stop_by_replay(self, clients: DemoClients) -> None:
        self.narrator.chapter("3. Replay stops a wrong version before any user meets it")
        self.narrator.note("Its labels are swapped. It answers quickly, with status 200.")
        wrong = models.mislabel(self.weights, self.versions_folder / "v2")
        with clients.sending(1) as replies:
            rollout = self._roll_out(wrong, Phase.PAUSED)
        expect(not _failures(replies) and not replies[rollout.revision, True], "users met the wrong version")
        self.narrator.success(f"It answered none of the users' {replies.total()} requests")
        shown = self._slicewise("status", "--examples")
        self.narrator.success(shown[0])
        example = shown[shown.index("") + 2 :][:3]
        expect(all(label in str(example) for label in ("POSITIVE", "NEGATIVE")), f"no example differs: {shown}")
        for line in example:
            self.narrator.success(line.strip())
        self.narrator.success(self._slicewise("abort")[0])

    def _promote(self, clients: DemoClients) -> None:
        self.narrator.chapter("4. A good version is promoted")
        same = models.copy(self.weights, self.versions_folder / "v3")
        with clients.sending(1) as replies:
            rollout = self._roll_out(same, Phase.PROMOTED)
        for gate in rollout.replay.gates if rollout.replay else ():
            self.narrator.success(f"On replay, {gate.name}: {gate.message}")
        expect(not _failures(replies), f"{_failures(replies)} requests failed during the rollout")
        self.narrator.success(
            f"Promoted. None of {replies.total()} requests failed; {replies[rollout.revision, True]} went to it"
        )

    def _go_back(self, clients: DemoClients) -> None:
        self.narrator.chapter("5. One command goes back to the previous version, which is still warm")
        status = self._wait("the previous revision", lambda status: status.revision(Role.PREVIOUS) is not None)
        previous = next(revision.name for revision in status.revisions if revision.role is Role.PREVIOUS)
        with clients.sending(2) as replies:
            answer = self._slicewise("rollback")
            self._wait("its first answer", lambda _: replies[previous, True] > 0)
        self.narrator.success(answer[0])
        for line in filter(None, answer[1:]):
            self.narrator.note(line)
        expect(not _failures(replies), f"{_failures(replies)} requests failed while going back")
        self.narrator.success(f"None of {replies.total()} requests failed, and no pod had to start")

    def _repartition(self, clients: DemoClients) -> None:
        self.narrator.chapter(f"6. A slice that no node offers, {_LARGER_PROFILE}, is cut")
        with clients.sending(1) as replies:
            self._apply(models.URI, "large", gpu={"profile": _LARGER_PROFILE})
            status = self._wait("a verdict", lambda status: _holds(status, ConditionType.STALLED), "large")
            self.narrator.note(status.conditions[0].message)
            self.narrator.note("kubectl apply, a GPUPool in mode Apply")
            pool = {"kind": names.POOL_KIND, "metadata": {"name": "h100"}, "spec": _H100_POOL}
            self.kubectl.apply({"apiVersion": names.API_VERSION} | pool)
            self._wait("the new slice", lambda status: _holds(status, ConditionType.READY), "large")
        for node in self.kubectl.get("gpupool", "h100")["status"]["nodes"]:
            self.narrator.success(f"{node['name']}: {' | '.join(node['gpus'])}")
        expect(not _failures(replies), f"{_failures(replies)} of its neighbour's requests failed")
        self.narrator.success(
            f"Ready on {_LARGER_PROFILE}, and none of its neighbour's {replies.total()} requests failed"
        )

    def _roll_out(self, uri: str, expected: Phase) -> RolloutStatus:
        self._apply(uri, rollout=_CANARY, replicas=1)  # More replicas would share the same cores.
        ends = Phase.PAUSED, Phase.PROMOTED, Phase.ROLLED_BACK
        rollout = self._wait("a verdict", lambda status: bool(status.rollout and status.rollout.phase in ends)).rollout
        if rollout is None or rollout.phase is not expected:
            raise ClusterError(f"the rollout should have been {expected}, but: {rollout}")
        return rollout

    def _slicewise(self, verb: str, *options: str) -> list[str]:
        """Runs a command as a user would, and returns the lines that it prints."""
        words = [verb, _NAME, *options]
        self.narrator.note(f"slicewise {' '.join(words)}")
        environment = os.environ | {"KUBECONFIG": str(self.kubectl.kubeconfig), "NO_COLOR": "1"}
        result = subprocess.run([sys.argv[0], *words], capture_output=True, text=True, env=environment, check=False)
        expect(result.returncode == 0, f"slicewise {verb}: {result.stderr.strip()}")
        return result.stdout.splitlines()

    def _classify(self, clients: DemoClients) -> None:
        answers = clients.classify(list(SENTENCES))
        for (sentence, expected), (label, score) in zip(SENTENCES.items(), answers, strict=True):
            expect(label == expected, f"{sentence!r} was called {label}")
            self.narrator.success(f"{label} {score:.3f}  {sentence}")

    def _apply(self, uri: str, name: str = _NAME, **spec: object) -> None:
        self.narrator.note(f"kubectl apply, with model.uri: {uri}")
        head = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}}
        self.kubectl.apply(head | {"spec": _SPEC | spec | {"model": {"uri": uri}}})

    def _wait(self, goal: str, is_reached: Callable[[Status], bool], name: str = _NAME) -> Status:
        status = Status()

        def check() -> tuple[bool, str]:
            nonlocal status
            service = InferenceService.model_validate(self.kubectl.get("infsvc", name))
            status = service.status
            top = headline.of(service, [], datetime.now(UTC))
            return top.is_ready is not None and is_reached(status), top.line().plain

        self.narrator.wait(goal, check)
        return status


def _holds(status: Status, kind: ConditionType) -> bool:
    condition = status.condition(kind)
    return condition is not None and condition.status == "True"


def _failures(replies: Counter[tuple[str, bool]]) -> int:
    return sum(count for (_, is_ok), count in replies.items() if not is_ok)
