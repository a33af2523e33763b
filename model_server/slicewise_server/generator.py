"""Generating text for many requests at once, a step at a time."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Literal, NamedTuple

from slicewise_server import limits
from slicewise_server.errors import (
    ContextError,
    DeviceLostError,
    OutOfMemoryError,
    RequestError,
    UnavailableError,
    one_line,
)
from slicewise_server.metrics import Metrics
from slicewise_server.options import Options
from slicewise_server.scheduling import continuous
from slicewise_server.scheduling.cost import CostModel
from slicewise_server.scheduling.usage import Usage
from slicewise_server.scheduling.worker import Worker
from slicewise_server.step import Chunk

if TYPE_CHECKING:
    from slicewise_server.engines.sampler import Sampler
    from slicewise_server.tasks.text_generation import TextGeneration
    from slicewise_server.tasks.transcript import Transcript

log = logging.getLogger(__name__)

_CAUTIOUS_SECONDS = 60


class Delta(NamedTuple):
    choice: int
    text: str
    finish: Literal["stop", "length"] | None


@dataclass
class Tally:
    """Of one request."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    completion_tokens: int = 0
    usage: Usage = field(default_factory=Usage)
    first_token_seconds: float | None = None
    """The part of `usage.alone` until then."""


@dataclass
class _Job:
    choice: int
    sampler: "Sampler"
    transcript: "Transcript"
    tokens_left: int
    options: Options
    tally: Tally
    news: asyncio.Queue[Delta | RequestError]
    counts_its_prompt: bool


class Generator:
    def __init__(self, task: "TextGeneration", runner: Worker, metrics: Metrics) -> None:
        max_running = task.max_streams
        self.task = task
        self._runner = runner
        self._metrics = metrics
        self._scheduler = continuous.Scheduler(task.blocks, max_running, task.chunk_tokens)
        self._jobs: dict[continuous.Sequence, _Job] = {}
        self._arrival = asyncio.Event()
        self._cost = CostModel()
        self._max_running, self._cautious_until = max_running, 0.0
        metrics.queued_rows = lambda: len(self._scheduler.waiting)
        metrics.cache_blocks = lambda: {"free": self._scheduler.blocks.free, "total": task.blocks}

    async def generate(self, prompts: Sequence[list[int]], options: Options, tally: Tally) -> AsyncGenerator[Delta]:
        """The choices of the first prompt are numbered first. Closing it frees their places before the next step."""
        news, jobs = asyncio.Queue[Delta | RequestError](), dict[continuous.Sequence, _Job]()
        if self._jobs and len(self._scheduler.waiting) + len(prompts) * options.n > limits.MAX_WAITING_SEQUENCES:
            raise UnavailableError("too many requests are waiting to be generated")
        for prompt in prompts:
            room = self.task.context - len(prompt)
            if not prompt or room < (options.max_tokens or 1):
                raise ContextError(len(prompt), options.max_tokens, self.task.context)
            tally.prompt_tokens += len(prompt)
            for number in range(options.n):
                parts = *self.task.begin(prompt, options, number), options.max_tokens or room
                jobs[continuous.Sequence(list(prompt))] = _Job(len(jobs), *parts, options, tally, news, number == 0)
        self._jobs |= jobs
        self._scheduler.waiting += jobs
        self._arrival.set()
        try:
            unfinished = len(jobs)
            while unfinished:
                if isinstance(delta := await news.get(), RequestError):
                    raise delta
                unfinished -= delta.finish is not None
                yield delta
        finally:
            for sequence in jobs:
                self._end(sequence)

    async def serve(self) -> None:
        """Runs until cancelled, or until a device is lost."""
        while await self._arrival.wait():
            if step := self._scheduler.next_step():
                await self._run(step)
            else:
                self._arrival.clear()
                self._relax()

    async def _run(self, step: dict[continuous.Sequence, Chunk]) -> None:
        drawing, started = [each for each, chunk in step.items() if chunk.wants_logits], monotonic()
        samplers = [self._jobs[each].sampler for each in drawing]
        try:
            tokens = await self._runner.call(self.task.step, list(step.values()), samplers)
        except DeviceLostError:
            raise
        except OutOfMemoryError as error:
            return self._shrink(step, error)
        except Exception as error:
            log.exception("a step failed")
            for sequence in step:
                self._end(sequence, RequestError(f"the model failed: {one_line(error)}"))
            return None
        self._charge(step, monotonic() - started)
        self._scheduler.done(step)
        if monotonic() > self._cautious_until:
            self._relax()
        for sequence, token in zip(drawing, tokens, strict=True):
            if job := self._jobs.get(sequence):
                self._deliver(sequence, job, token)
        return None

    def _deliver(self, sequence: continuous.Sequence, job: _Job, token: int) -> None:
        if token < 0:
            return self._end(sequence, RequestError("the model's output holds NaN or infinity"))
        tally, is_end = job.tally, token in self.task.ends and not job.options.ignore_eos
        sequence.tokens.append(token)
        job.tokens_left -= 1
        tally.completion_tokens += 1
        tally.first_token_seconds = tally.first_token_seconds or tally.usage.alone
        tally.reused_tokens += (sequence.reused or 0) * job.counts_its_prompt
        job.counts_its_prompt = False
        text = job.transcript.add(None if is_end else token, is_last=is_end or not job.tokens_left)
        is_stopped = is_end or job.transcript.has_stopped
        job.news.put_nowait(Delta(job.choice, text, "stop" if is_stopped else None if job.tokens_left else "length"))
        return self._end(sequence) if is_stopped or not job.tokens_left else None

    def _charge(self, step: dict[continuous.Sequence, Chunk], seconds: float) -> None:
        """By tokens, so that a long answer is more load than a short one."""
        size, cost = sum(len(chunk.tokens) for chunk in step.values()), self._cost
        cost.observe(size, seconds)
        self._metrics.model.observe(seconds)
        self._metrics.batch_rows.observe(len(step))
        # Batches count as no fuller than they can be before each token takes twice as long as alone.
        work = seconds * cost.saving(size, self._scheduler.max_running, 2 * cost.seconds(1)) / size
        for sequence, chunk in step.items():
            if job := self._jobs.get(sequence):
                job.tally.usage.work += work * len(chunk.tokens)
                job.tally.usage.alone += seconds * cost.seconds(len(chunk.tokens)) / cost.seconds(size) / job.options.n

    def _shrink(self, step: dict[continuous.Sequence, Chunk], error: OutOfMemoryError) -> None:
        """Nothing of the step has counted, so a smaller one is tried. If there is none, the sequence fails."""
        scheduler = self._scheduler
        self._metrics.out_of_memory += 1
        self._cautious_until = monotonic() + _CAUTIOUS_SECONDS
        if scheduler.chunk_tokens > 2 and any(len(chunk.tokens) > 1 for chunk in step.values()):
            scheduler.chunk_tokens //= 2
        elif len(scheduler.running) > 1:
            scheduler.remove(youngest := scheduler.running[-1])
            scheduler.waiting.insert(0, youngest)
            scheduler.max_running = len(scheduler.running)
        else:
            self._end(next(iter(step)), error)

    def _relax(self) -> None:
        """What ran out of memory has most likely gone."""
        self._scheduler.max_running, self._scheduler.chunk_tokens = self._max_running, self.task.chunk_tokens

    def _end(self, sequence: continuous.Sequence, error: RequestError | None = None) -> None:
        self._scheduler.remove(sequence)
        if (job := self._jobs.pop(sequence, None)) and error:
            job.news.put_nowait(error)
