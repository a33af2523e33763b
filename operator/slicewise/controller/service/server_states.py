"""Polls model servers for their start-up phase, and for the weights and fast paths that they ended up with."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.api.status import Fallback, Startup
from slicewise.clients.pods import PodClient
from slicewise.policy.observed import StartupBenchmark, StartupStage, WorkloadState
from slicewise.policy.status import diagnosis
from slicewise.shared.pods import container_statuses, is_serving, is_vllm, pod_url, reports_state
from slicewise_common.server_state import TCP_TRANSPORT, ServerState, StartupPhase

# Slow pods must not delay the tick, which comes every 5 s by default.
_POLL_TIMEOUT_SECONDS = 3
# A ready pod that has not answered this often is behind a NetworkPolicy, or is not our server.
_MAX_UNANSWERED = 3
# The server answers from memory, and reads the source itself at a pace that suits the store.
_SOURCE_POLL_SECONDS = 10
# Each request takes half a millisecond of CPU. With more revisions than this they take turns: 1,000 within 50 s.
_MAX_SOURCE_POLLS = 200


class _ContainerRun(NamedTuple):
    """One run of a pod's server. A restarted container may load other weights, so it is asked anew."""

    pod_uid: str
    restarts: int


class ServerStatePoller:
    """Pods are asked once per tick until they are ready. After that, only one of each revision is asked."""

    def __init__(self, client: PodClient) -> None:
        self._client = client
        self._states: dict[_ContainerRun, ServerState] = {}
        self._unanswered: Counter[_ContainerRun] = Counter()
        self._next_source_poll = 0.0
        self._source_turn = 0

    def states(self, pods: Iterable[Json]) -> list[ServerState | None]:
        return [self._states.get(_run(pod)) for pod in pods]

    def describe(self, workload: WorkloadState, pods: Sequence[Json]) -> WorkloadState:
        """Returns the workload with what the servers of these pods have reported."""
        starting = filter(None, self.states(pod for pod in pods if not is_serving(pod)))
        stages = [StartupStage(each.phase.value, each.note, each.retrying) for each in starting if not _is_ready(each)]
        serving = self.states(filter(is_serving, pods))
        transports = [state.transport for state in serving if state and state.transport]
        newest_first = sorted(pods, key=lambda pod: pod["metadata"].get("creationTimestamp", ""), reverse=True)
        return replace(
            workload,
            stage=min(stages, default=None),
            weights=tuple(state.weights if state else None for state in serving),
            source=next((state.source for state in self.states(_source_readers(pods)) if state), None),
            measured=_benchmark(self.states(pods)),
            fallbacks=tuple(map(_fallbacks, serving)),
            gives_embeddings=any(state.gives_embeddings for state in serving if state),
            transport=min(transports, key=lambda each: (each != TCP_TRANSPORT, each), default=None),
            startup=next(filter(None, map(_startup, newest_first, self.states(newest_first))), None),
        )

    async def ask_newly_ready(self, pods: Iterable[Json], revisions: Collection[str]) -> None:
        """Asks the ready pods of these revisions what they loaded, without waiting for the next tick."""
        ready = [pod for pod in pods if _revision(pod) in revisions and is_serving(pod) and reports_state(pod)]
        await asyncio.gather(*(self._ask(pod) for pod in ready if self._is_pending(_run(pod))))

    async def ask_again(self, pods: Iterable[Json]) -> None:
        await asyncio.gather(*map(self._ask, pods))

    async def refresh(self, pods: Iterable[Json]) -> None:
        running = {_run(pod): pod for pod in pods if reports_state(pod) and _is_running(pod)}
        self._states = {run: state for run, state in self._states.items() if run in running}
        self._unanswered = Counter({run: count for run, count in self._unanswered.items() if run in running})
        due = set(filter(self._is_pending, running))
        if time.monotonic() >= self._next_source_poll:
            self._next_source_poll = time.monotonic() + _SOURCE_POLL_SECONDS
            readers = list(map(_run, _source_readers(running.values())))
            turns = max(math.ceil(len(readers) / _MAX_SOURCE_POLLS), 1)
            self._source_turn = (self._source_turn + 1) % turns
            due.update(readers[self._source_turn :: turns])
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_TIMEOUT_SECONDS):
                await asyncio.gather(*(self._ask(running[run]) for run in due))

    def _is_pending(self, run: _ContainerRun) -> bool:
        return not _is_ready(self._states.get(run)) and self._unanswered[run] < _MAX_UNANSWERED

    async def _ask(self, pod: Json) -> None:
        url = pod_url(pod, names.MODEL_PORT)
        state = await self._client.server_state(url) if url else None
        if state:
            self._states[_run(pod)] = state
        elif is_serving(pod):
            self._unanswered[_run(pod)] += 1


def _is_running(pod: Json) -> bool:
    """A vLLM pod is Pending for as long as its sidecar downloads."""
    phase = pod["status"].get("phase")
    return bool(phase == "Running" or (phase == "Pending" and is_vllm(pod)))


def _run(pod: Json) -> _ContainerRun:
    restarts = sum(each["restartCount"] for each in container_statuses(pod))
    return _ContainerRun(pod["metadata"]["uid"], restarts)


def _revision(pod: Json) -> str | None:
    labels: dict[str, str] = pod["metadata"].get("labels", {})
    return labels.get(names.REVISION_LABEL)


def _source_readers(pods: Iterable[Json]) -> Iterable[Json]:
    """Chooses one ready pod of each revision, the same one each time, to say what the source holds."""
    ready = sorted(filter(is_serving, pods), key=_run)
    return {(pod["metadata"].get("namespace"), _revision(pod)): pod for pod in ready}.values()


def _is_ready(state: ServerState | None) -> bool:
    return state is not None and state.phase is StartupPhase.READY


def _startup(pod: Json, state: ServerState | None) -> Startup | None:
    if state is None or state.startup is None:
        return None
    phases = {name: round(seconds, 1) for name, seconds in msgspec.structs.asdict(state.startup).items()}
    return Startup(container=diagnosis.seconds_until_launch(pod), **phases)


def _benchmark(states: Iterable[ServerState | None]) -> StartupBenchmark | None:
    measured = next((state.measured for state in states if state and state.measured), None)
    if measured is None:
        return None
    return StartupBenchmark(measured["seconds"], measured["rate"], round(measured["memory_mib"] or 0) or None)


def _fallbacks(state: ServerState | None) -> tuple[Fallback, ...] | None:
    """Returns None until the server is ready, since its checks of the fast paths are not over before then."""
    if state and _is_ready(state):
        return tuple(Fallback(path=path, reason=reason) for path, reason in state.fallbacks.items())
    return None
