"""The task text-generation loads a language model, and launches its steps on one device or several."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from slicewise_server.core import limits
from slicewise_server.core.errors import DeviceLostError, one_line
from slicewise_server.core.tensors import TensorSpec
from slicewise_server.engines.gpu import faults
from slicewise_server.generation import ranks
from slicewise_server.generation.followers import Followers, OnLost
from slicewise_server.generation.language_model import LanguageModel
from slicewise_server.generation.runner.capacity import MAX_SCORED_LOGITS, CacheCapacity
from slicewise_server.generation.runner.launcher import Collect, StepLauncher
from slicewise_server.generation.runner.model_runner import ModelRunner
from slicewise_server.generation.sampling_params import SamplingParams
from slicewise_server.generation.step import BLOCK_TOKENS, Chunk, SampleRequest
from slicewise_server.tasks.checkpoints.pretrained import Pretrained
from slicewise_server.tasks.task import TaskInterface

# Prefilling this many tokens holds the streams up for no longer than a few of their own steps.
_GPU_CHUNK_TOKENS = 1024
_CPU_CHUNK_TOKENS = 64


def load_runner(source: Pretrained, rank: int = 0, rendezvous: ranks.Rendezvous | None = None) -> ModelRunner:
    options: dict[str, Any] = {}
    engine = source.engine
    if rendezvous:
        options["distributed_config"] = ranks.layout(source.part(AutoConfig).get_text_config(), source.settings)
        engine = replace(engine, device=ranks.join(rank, source.settings, rendezvous, engine.device))
    return ModelRunner(partial(replace(source, engine=engine).model, AutoModelForCausalLM, **options), engine)


class TextGeneration(LanguageModel, TaskInterface):
    inputs = (TensorSpec("text", "BYTES", [-1]),)
    outputs = (TensorSpec("text", "BYTES", [-1]),)
    max_request_rows = limits.MAX_PROMPTS
    declared_parameters = SamplingParams
    why_rows_cannot_be_cached = "a language model has its prefix cache instead"

    def __init__(self, source: Pretrained, lost: OnLost) -> None:
        settings = source.settings
        self._engine = source.engine
        if source.engine.runtime:
            source.engine.require_plain_torch("a language model")
        if settings.ranks > 1:
            source.engine.require_plain_torch("a language model on several GPUs")
        tokenizer = source.part(AutoTokenizer)
        self._followers = None
        if settings.ranks > 1:
            ranks.layout(source.part(AutoConfig).get_text_config(), settings)
            self._followers = Followers(source.folder, settings, self._engine.device, lost)
        self._runner = load_runner(source, rendezvous=self._followers.rendezvous if self._followers else None)
        if self._followers:
            self._followers.broadcast("start", settings)
        self.capacity: CacheCapacity = self._runner.start(settings)
        self.allows_pickle = settings.allow_pickle
        context = min(self._runner.context, self.capacity.blocks * BLOCK_TOKENS)
        super().__init__(tokenizer, self._runner.generation_config, self._runner.vocabulary, context)
        self.max_scored_rows = max(MAX_SCORED_LOGITS // self._runner.vocabulary, 1)

        is_on_gpu = self._engine.device.type == "cuda"
        self.chunk_tokens = _GPU_CHUNK_TOKENS if is_on_gpu else _CPU_CHUNK_TOKENS
        # A step of a single process on the CPU may be slow, so that is left to the watchdog.
        self.step_timeout = limits.STEP_SECONDS if is_on_gpu or self._followers else None
        forward = self._step_on_every_rank if self._followers else self._runner.step
        self._launcher = StepLauncher(forward, self._runner.sampler(), self._runner.vocabulary, self._engine.device)
        # The other ranks learn each token from the host, so no step can start before the last one's are known.
        self.overlaps = not self._followers and self._launcher.verify_overlap(self._engine.fast_paths)

    def launch(self, chunks: Sequence[Chunk], requests: Sequence[SampleRequest]) -> Collect:
        """Starts a step. There is one sample request for each chunk that wants logits."""
        collect = faults.guarded(self._engine.device, partial(self._launcher.launch, chunks, requests))
        return partial(faults.guarded, self._engine.device, collect)

    def call_runners(self, method: str, *arguments: object) -> Any:
        """Calls a method of every rank's model runner, and returns the first one's result."""
        if self._followers:
            self._followers.broadcast(method, *arguments)
        return faults.guarded(self._engine.device, partial(getattr(self._runner, method), *arguments))

    def _step_on_every_rank(self, chunks: Sequence[Chunk], token_table: torch.Tensor | None) -> torch.Tensor:
        assert self._followers
        try:
            self._followers.broadcast("step", chunks)
            return self._runner.step(chunks, token_table)
        except Exception as error:
            raise DeviceLostError(f"the ranks are out of step: {one_line(error)}") from error
