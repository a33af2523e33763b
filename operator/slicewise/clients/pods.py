"""Asks routers and model servers directly for facts that a Prometheus scrape would bring too late."""

import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from urllib.parse import urlencode

import aiohttp
import msgspec

from slicewise.api import names
from slicewise.api.schema import Json
from slicewise.shared.certificates import CertificateState
from slicewise.shared.pods import PodProgress
from slicewise.shared.replay import ReplayPage
from slicewise.shared.trial import EventPage
from slicewise_common.adapters import AdapterState
from slicewise_common.members import MemberState, PoolPodState
from slicewise_common.server_state import SampleMeasurement, ServerState, StartupPhase, StartupTimes

# A pod answers from memory, and a reconcile waits for it.
_TIMEOUT = aiohttp.ClientTimeout(total=2)
# This is longer than a router holds back its answer about backlogs.
_LONG_POLL_TIMEOUT = aiohttp.ClientTimeout(total=20, connect=2)
# The largest honest answer is a page of a router's event log, or of its replayed pairs.
_MAX_ANSWER_BYTES = 2**18
# This is for as many members as a list can hold, if each has failed.
_MAX_POOL_STATE_BYTES = 2**22
# These bound what a pod can put into a status, which every router watches. Our server has fewer than ten fast paths.
_MAX_FALLBACKS = 16
_MAX_TEXT_CHARS = 300
_MAX_VERSION_CHARS = 80
_FAST_PATH = re.compile(r"[a-z0-9-]{1,32}")
# No real count or measurement is this large, and the bounds keep later arithmetic finite.
_MAX_COUNT = 10**6
_MAX_MEASUREMENT = 1e9
_MAX_EPOCH_SECONDS = 1e10


class PodClient:
    """A pod may run any image, so nothing in its answer is taken on trust."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def has_keys(self, routers: Iterable[str], model: str, secret: str) -> list[bool | None]:
        """Returns, for each router that answers, whether the Secret gave it keys, or None if it is not mounted."""
        found = (answer.get("keys") for answer in await self._ask_routers(routers, model) if answer)
        return [
            None if not isinstance(each, dict) or each.get(secret) is None else bool(each[secret]) for each in found
        ]

    async def certificates(self, routers: Iterable[str], model: str, secret: str) -> list[CertificateState | None]:
        """Returns, for each router that answers, the certificate's state, or None if its Secret is not mounted."""
        found = (answer.get("certificates") for answer in await self._ask_routers(routers, model) if answer)
        states = (each.get(secret) if isinstance(each, dict) else None for each in found)
        return [next((known for known in CertificateState if known == each), None) for each in states]

    async def revisions_in_use(self, routers: Iterable[str], model: str) -> frozenset[str] | None:
        """Returns the revisions that any router sends to or awaits a reply from, or None unless all routers answer."""
        answers = await self._ask_routers(routers, model)
        if not all(isinstance(answer.get("revisions"), list) for answer in answers):
            return None
        return frozenset(str(name) for answer in answers for name in answer["revisions"])

    async def work_in_flight(self, routers: Iterable[str], model: str) -> Counter[str]:
        """Returns the work in flight on each pod, summed over the routers."""
        answers = await self._ask_routers(routers, model)
        return sum((_counts(answer.get("pods")) for answer in answers), Counter[str]())

    async def progress(self, routers: Iterable[str], model: str) -> dict[str, list[PodProgress]]:
        """Returns the routers' reports on each pod, or none unless all answer: a silent one may get its replies."""
        reports = defaultdict(list)
        for answer in await self._ask_routers(routers, model):
            try:
                by_pod = msgspec.convert(answer.get("progress"), dict[str, PodProgress])
            except msgspec.ValidationError:
                return {}
            for pod, report in by_pod.items():
                reports[pod].append(report)
        return dict(reports)

    async def backlogs(self, router: str, *, may_wait: bool) -> dict[str, int]:
        """Returns each model's waiting requests. With `may_wait`, the router delays its answer until there are some."""
        url = router + names.BACKLOG_PATH + ("?wait" if may_wait else "")
        return _counts(await self._ask(url, _LONG_POLL_TIMEOUT))

    async def journal(self, router: str, ledger: str, cursor: str) -> EventPage | None:
        answer = await self._ask(f"{router}{names.JOURNAL_PATH}?{urlencode({'ledger': ledger, 'after': cursor})}")
        try:
            return msgspec.convert(answer, EventPage)
        except msgspec.ValidationError:
            return None

    async def replay_page(self, router: str, model: str, run: str, cursor: str) -> ReplayPage | None:
        """Returns None if the router does not answer, or is of a release that has no replay."""
        query = urlencode({"model": model, "run": run, "after": cursor})
        try:
            return msgspec.convert(await self._ask(f"{router}{names.REPLAY_PATH}?{query}"), ReplayPage)
        except msgspec.ValidationError:
            return None

    async def payload_log_failures(self, router: str) -> dict[str, str] | None:
        """Returns, by service, why the router's records are not being written, or None if it does not answer."""
        failures = (await self._ask(router + names.PAYLOAD_LOGS_PATH)).get("failures")
        return {name: _printable(str(why)) for name, why in failures.items()} if isinstance(failures, dict) else None

    async def server_state(self, url: str) -> ServerState | None:
        answer = await self._ask(url + names.STATE_PATH)
        if answer.get("phase") not in list(StartupPhase):
            return None
        return ServerState(
            phase=StartupPhase(answer["phase"]),
            note=str(answer.get("note") or "")[:_MAX_TEXT_CHARS],
            weights=_version(answer.get("weights")),
            measured=_measured(answer.get("measured")),
            fallbacks=_fallbacks(answer.get("fallbacks")),
            source=_version(answer.get("source")),
            retrying=answer.get("retrying") is True,
            gives_embeddings=answer.get("gives_embeddings") is True,
            adapters=_adapters(answer.get("adapters")),
            startup=_startup(answer.get("startup")),
            transport=str(answer.get("transport") or "")[:_MAX_TEXT_CHARS] or None,
        )

    async def pool_pod_state(self, url: str) -> PoolPodState | None:
        """Only the names in a status are ever looked up, so a pod cannot add any member."""
        try:
            state = msgspec.convert(
                await self._ask(url + names.STATE_PATH, max_bytes=_MAX_POOL_STATE_BYTES), PoolPodState
            )
        except msgspec.ValidationError:
            return None
        members = {revision: _member(each) for revision, each in state.members.items()}
        return PoolPodState(members, state.reload_seconds if _measurement(state.reload_seconds) else 0)

    async def _ask_routers(self, routers: Iterable[str], model: str) -> list[Json]:
        return await asyncio.gather(*(self._ask(f"{url}{names.STATE_PATH}/{model}") for url in routers))

    async def _ask(self, url: str, limit: aiohttp.ClientTimeout = _TIMEOUT, max_bytes: int = _MAX_ANSWER_BYTES) -> Json:
        """Returns the JSON object at the URL, or an empty one after any fault."""
        try:
            async with self._session.get(url, timeout=limit, allow_redirects=False) as response:
                size = response.content_length or 0
                if response.status != 200 or not 0 < size <= max_bytes:
                    return {}
                return dict(json.loads(await response.content.readexactly(size)))
        except (aiohttp.ClientError, TimeoutError, EOFError, TypeError, ValueError, RecursionError):
            return {}


def _version(value: object) -> str | None:
    return _printable(value)[:_MAX_VERSION_CHARS] if value and isinstance(value, str) else None


def _measured(answer: object) -> SampleMeasurement | None:
    if not isinstance(answer, dict):
        return None
    return SampleMeasurement(
        seconds=_measurement(answer.get("seconds")),
        rate=_measurement(answer.get("rate")),
        memory_mib=_measurement(answer.get("memory_mib")),
    )


def _startup(answer: object) -> StartupTimes | None:
    if not isinstance(answer, dict):
        return None
    return StartupTimes(*(_measurement(answer.get(part)) or 0 for part in StartupTimes.__struct_fields__))


def _measurement(value: object) -> float | None:
    return float(f"{value:.4g}") if isinstance(value, int | float) and 0 < value < _MAX_MEASUREMENT else None


def _fallbacks(answer: object) -> dict[str, str]:
    entries = answer.items() if isinstance(answer, dict) else ()
    valid = sorted((path, reason) for path, reason in entries if _FAST_PATH.fullmatch(path) and isinstance(reason, str))
    return {path: _printable(reason) for path, reason in valid[:_MAX_FALLBACKS]}


def _adapters(answer: object) -> tuple[AdapterState, ...] | None:
    """Only the names of the spec are ever looked up, so a pod cannot add any to a status."""
    try:
        states = msgspec.convert(answer, list[AdapterState])
    except msgspec.ValidationError:
        return None
    return tuple(
        msgspec.structs.replace(each, version=_version(each.version), error=each.error and _printable(each.error))
        for each in states
    )


def _member(state: MemberState) -> MemberState:
    failure = state.failure and msgspec.structs.replace(
        state.failure, message=_printable(state.failure.message), at=min(max(0, state.failure.at), _MAX_EPOCH_SECONDS)
    )
    return MemberState(state.id, _version(state.weights), _version(state.source), state.gives_embeddings, failure)


def _printable(reason: str) -> str:
    """Replaces control characters, since the text will be shown in a terminal."""
    return re.sub(r"[^ -~]", " ", reason[:_MAX_TEXT_CHARS])


def _counts(answer: object) -> Counter[str]:
    entries = answer.items() if isinstance(answer, dict) else ()
    return Counter({name: min(count, _MAX_COUNT) for name, count in entries if type(count) is int and count > 0})
