"""Gets rows answered. It waits out a service that is busy or away, and narrows a failure down to the row at fault."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

import aiohttp
import msgspec

from slicewise.batch.errors import BatchError
from slicewise.batch.output import RowAnswer
from slicewise.batch.pacing import BatchPacer
from slicewise.batch.rows import BatchRow
from slicewise_common import request_routes

_BUSY_STATUSES = (429, 503)
_NO_CONNECTION = 0
# These may be a row's own fault, or a pod's. A timeout also comes when online traffic leaves no capacity.
_MAX_ATTEMPTS = {500: 2, 502: 5, 504: 10}
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 15
_MAX_MESSAGE_CHARACTERS = 500


class _Predictions(msgspec.Struct):
    predictions: list[msgspec.Raw]


class ServiceReply(NamedTuple):
    status: int
    body: bytes
    request_id: str = ""

    @property
    def json(self) -> Any:
        """It is None if the body is no JSON."""
        try:
            return msgspec.json.decode(self.body)
        except (msgspec.DecodeError, UnicodeError):
            return None

    @property
    def predictions(self) -> list[msgspec.Raw]:
        """They stay text, which takes a third of the memory of parsed embeddings, but are put on one line."""
        try:
            listed = msgspec.json.decode(self.body, type=_Predictions).predictions if self.status == 200 else []
        except (msgspec.DecodeError, UnicodeError):
            return []
        return [msgspec.Raw(msgspec.json.format(each, indent=-1)) for each in listed]

    @property
    def message(self) -> str:
        error = document.get("error") if isinstance(document := self.json, dict) else None
        text = (error.get("message") if isinstance(error, dict) else error) or self.body.decode(errors="replace")
        return " ".join(str(text).split())[:_MAX_MESSAGE_CHARACTERS] or f"status {self.status}"


class RowSender:
    def __init__(self, session: aiohttp.ClientSession, service: str, pacer: BatchPacer, give_up_seconds: float) -> None:
        """`session` has the service's base URL, and the headers for every request."""
        self.delay = ""
        """Why the last request must be sent again, if it must."""
        self._session = session
        self._service = service
        self._pacer = pacer
        self._give_up_seconds = give_up_seconds
        self._answered_at = monotonic()
        self._has_connected = False

    async def answer(self, rows: Sequence[BatchRow]) -> list[RowAnswer]:
        """The rows are instances, or else there is only one. Raises BatchError."""
        first = rows[0]
        if first.problem:
            return [RowAnswer(None, None, first.problem)]
        if first.path:
            reply = await self.ask(first.path, first.payload)
            return [
                RowAnswer(reply.status, reply.json, reply.message if reply.status != 200 else None, reply.request_id)
            ]
        body = b'{"instances":[%b]}' % b",".join(row.payload for row in rows)
        reply = await self.ask(request_routes.V1.format(self._service), body, may_split=len(rows) > 1)
        predictions = reply.predictions
        if len(predictions) == len(rows):
            return [RowAnswer(200, each) for each in predictions]
        if len(rows) == 1:
            document = reply.json if reply.status == 200 else None
            return [RowAnswer(reply.status, document, None if document else reply.message)]
        middle = len(rows) // 2
        return [*await self.answer(rows[:middle]), *await self.answer(rows[middle:])]

    async def ask(self, path: str, body: bytes | None = None, *, may_split: bool = False) -> ServiceReply:
        """Returns a reply that asking again would not change. Raises BatchError if no row could get an answer."""
        attempts = Counter[int]()
        pause = _FIRST_PAUSE_SECONDS
        while True:
            async with self._pacer.slot() as sent_at:
                reply = await self._send(path, body)
                attempts[reply.status] += 1
                is_passing = reply.status in (_NO_CONNECTION, *_BUSY_STATUSES)
                if is_passing or reply.status in (502, 504):
                    self._pacer.record_refusal(sent_at)
                elif reply.status == 200:
                    self._pacer.record_answer(sent_at)
                if not is_passing and (may_split or attempts[reply.status] >= _MAX_ATTEMPTS.get(reply.status, 1)):
                    self._answered_at = monotonic()
                    self.delay = ""
                    return reply
                self.delay = reply.message
                if monotonic() - self._answered_at > self._give_up_seconds:
                    raise BatchError(f"nothing has been answered for {self._give_up_seconds:g} s: {reply.message}")
                await asyncio.sleep(pause)  # The slot is kept, so that no other request takes this one's place.
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    async def _send(self, path: str, body: bytes | None) -> ServiceReply:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, path.lstrip("/"), data=body, allow_redirects=False) as response:
                reply = ServiceReply(response.status, await response.read(), response.headers.get("X-Request-Id", ""))
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"cannot reach the service: {str(error) or 'no answer in time'}"
            if not self._has_connected:
                raise BatchError(message) from None
            return ServiceReply(_NO_CONNECTION, message.encode())
        self._has_connected = True
        is_gone = reply.status == 404 and body is not None and not await self.has_model()
        if is_gone or reply.status in (401, 403) or 300 <= reply.status < 400:
            raise BatchError(f"the service answered {reply.status}: {reply.message}")
        return reply

    async def has_model(self) -> bool:
        """A 404 is a row's fault if the model lacks its adapter or its route, and not if the model is gone."""
        listing = await self._send("/v1/models", None)
        return listing.status != 200 or f'"{self._service}"'.encode() in listing.body
