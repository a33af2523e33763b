"""Runs a batch: reads ahead of the answers by a bounded window, and writes the answers in the rows' order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

import aiohttp

from slicewise.batch.errors import BatchError
from slicewise.batch.output import BatchOutput, RowAnswer
from slicewise.batch.pacing import BatchPacer
from slicewise.batch.records import RecordReader
from slicewise.batch.rows import BatchRow, ModelInput, RowBuilder
from slicewise.batch.sender import RowSender
from slicewise.batch.source import open_input
from slicewise_common.files import ReadError
from slicewise_common.limits import MAX_TIMEOUT_SECONDS, MIB

# A request may first wait for the service to wake, and then for its answer.
_TIMEOUT = aiohttp.ClientTimeout(total=2 * MAX_TIMEOUT_SECONDS + 30, sock_connect=10)
_MAX_REQUEST_BYTES = MIB
# While one slow request holds the output up, the window lets the others go on for this many rounds.
_WINDOW_ROUNDS = 4
_MAX_WINDOW_BYTES = 64 * MIB
# If none of the first rows can be sent, the command is at fault and not the rows.
_CHECKED_ROWS = 20


@dataclass(frozen=True)
class BatchSettings:
    url: str
    model: str
    input: str
    output: Path
    columns: Mapping[str, str]
    api_key: str | None
    rows_per_request: int
    max_in_flight: int
    give_up_seconds: float


class BatchProgress(NamedTuple):
    rows: int
    resumed: int
    """The rows that an earlier run had answered."""
    failed: int
    first_error: str
    fraction: float
    delay: str


class _Pending(NamedTuple):
    rows: list[BatchRow]
    answers: asyncio.Task[list[RowAnswer]]
    fraction: float


async def run(settings: BatchSettings, watch: Callable[[Callable[[], BatchProgress]], None]) -> BatchProgress:
    """`watch` is given a function that says how far the batch is. Raises BatchError, or ReadError for the input."""
    headers = {"Slicewise-Priority": "low", "Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
    async with AsyncExitStack() as stack:
        file = await asyncio.to_thread(open_input, settings.input)
        stack.enter_context(file.content)
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(settings.url, connector=connector, headers=headers, timeout=_TIMEOUT)
        await stack.enter_async_context(session)
        service = settings.model.partition(":")[0]
        sender = RowSender(session, service, BatchPacer(settings.max_in_flight), settings.give_up_seconds)
        builder = await _builder(settings, sender)
        reader = RecordReader(file, builder.is_known)
        rows = await asyncio.to_thread(_checked, map(builder.build, count(1), reader))
        output = BatchOutput(settings.output)
        stack.callback(output.close)
        await asyncio.to_thread(output.resume, rows)
        pipeline = _Pipeline(sender, output, reader, window=_WINDOW_ROUNDS * settings.max_in_flight)
        watch(pipeline.progress)
        await pipeline.run(_requests(rows, settings.rows_per_request))
        return pipeline.progress()


async def _builder(settings: BatchSettings, sender: RowSender) -> RowBuilder:
    service, _, adapter = settings.model.partition(":")
    reply = await sender.ask(f"/v2/models/{service}")
    if reply.status == 404 and not await sender.has_model():
        raise BatchError(f"the service answered 404: {reply.message}")
    # KServe's protocol cannot name an adapter.
    described = reply.json if reply.status == 200 and isinstance(reply.json, dict) and not adapter else {}
    inputs = [ModelInput(each["name"], each["datatype"] != "BYTES") for each in described.get("inputs") or ()]
    names = [each.name for each in inputs]
    if unknown := next((name for name in settings.columns if name and names and name not in names), None):
        raise BatchError(f"the model has no input {unknown!r}; it has {', '.join(names)}")
    gives_embeddings = any(each["name"] == "embedding" for each in described.get("outputs") or ())
    is_described = described.get("inputs") is not None
    return RowBuilder(settings.model, inputs if is_described else None, gives_embeddings, settings.columns)


def _checked(rows: Iterator[BatchRow]) -> Iterator[BatchRow]:
    first = list(islice(rows, _CHECKED_ROWS))
    if all(row.problem for row in first):
        raise ReadError(first[0].problem if first else "it has no rows")
    return chain(first, rows)


def _requests(rows: Iterable[BatchRow], max_rows: int) -> Iterator[list[BatchRow]]:
    """Instances that follow one another share a request."""
    instances: list[BatchRow] = []
    for row in rows:
        is_instance = not (row.path or row.problem)
        if instances and not (is_instance and _size([*instances, row]) <= _MAX_REQUEST_BYTES):
            yield instances
            instances = []
        instances.append(row)
        if not is_instance or len(instances) == max_rows:
            yield instances
            instances = []
    if instances:
        yield instances


def _size(rows: Iterable[BatchRow]) -> int:
    return sum(len(row.payload) for row in rows)


class _Pipeline:
    def __init__(self, sender: RowSender, output: BatchOutput, reader: RecordReader, window: int) -> None:
        self._sender = sender
        self._output = output
        self._reader = reader
        self._window = window
        self._resumed = output.rows
        self._fraction = reader.progress if output.rows else 0
        self._pending = deque[_Pending]()
        self._pending_bytes = 0

    def progress(self) -> BatchProgress:
        output = self._output
        return BatchProgress(
            output.rows, self._resumed, output.failed, output.first_error, self._fraction, self._sender.delay
        )

    async def run(self, requests: Iterator[list[BatchRow]]) -> None:
        try:
            try:
                while rows := await asyncio.to_thread(next, requests, None):
                    answers = asyncio.create_task(self._sender.answer(rows))
                    self._pending.append(_Pending(rows, answers, self._reader.progress))
                    self._pending_bytes += _size(rows)
                    while self._pending and (self._is_full or self._pending[0].answers.done()):
                        await self._write_oldest()
            except ReadError:
                await self._write_all()
                raise
            await self._write_all()
        finally:
            for each in self._pending:
                each.answers.cancel()
            await asyncio.gather(*(each.answers for each in self._pending), return_exceptions=True)

    @property
    def _is_full(self) -> bool:
        return len(self._pending) >= self._window or self._pending_bytes >= _MAX_WINDOW_BYTES

    async def _write_all(self) -> None:
        while self._pending:
            await self._write_oldest()

    async def _write_oldest(self) -> None:
        rows, answers, self._fraction = self._pending.popleft()
        self._pending_bytes -= _size(rows)
        self._output.write(rows, await answers)
