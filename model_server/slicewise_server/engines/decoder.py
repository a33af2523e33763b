"""A transformers language model with a paged cache: all of it, or one rank's share."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from slicewise_server.engines import device as devices
from slicewise_server.engines.cpu import ThreadGovernor
from slicewise_server.engines.paged import PagedCache
from slicewise_server.engines.torch_engine import Engine
from slicewise_server.errors import UnsuitedError
from slicewise_server.step import BLOCK_TOKENS, Chunk

log = logging.getLogger(__name__)

_ATTENTION = "slicewise_paged"
# The rest is for activations, which grow with the chunk and the context.
_GPU_SHARE = 0.8
_MOST_CPU_BYTES = 2 * 2**30
_OWN_WAYS = "it keeps more than keys and values, or has an attention of its own"


class Decoder:
    def __init__(self, load: Callable[..., Any], engine: Engine) -> None:
        """`load` takes options for from_pretrained."""
        from transformers import AttentionInterface

        self._engine, self._threads = engine, ThreadGovernor(torch.get_num_threads())
        self._cache = PagedCache(engine.device, blocks=1)
        AttentionInterface.register(name := f"{_ATTENTION}_{id(self)}", self._cache.attend)
        try:
            self._model = load(attn_implementation=name)
        except KeyError as error:
            if name in error.args:  # It looks its attention up in a table of its own.
                raise UnsuitedError(_OWN_WAYS) from None
            raise
        self.config, self.generation_config = self._model.config.get_text_config(), self._model.generation_config
        if set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            raise UnsuitedError(_OWN_WAYS)
        if distributed.is_initialized():
            log.info("rank %d holds %d bytes of weights", distributed.get_rank(), self._weight_bytes())

    @property
    def context(self) -> int:
        """LongRoPE changes frequencies for a whole step once any position is beyond the original context."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        return getattr(self.config, "max_position_embeddings", None) or 2048

    def _weight_bytes(self) -> int:
        shares = (each.to_local() if hasattr(each, "to_local") else each for each in self._model.parameters())
        return sum(each.nbytes for each in shares)

    def make_cache(self, most_tokens: int | None) -> int:
        """Returns its blocks."""
        # In half precision, rounding alone can upset one sample. State that the cache lacks upsets them all.
        samples = [[self.config.vocab_size * part // 5 + place for place in range(8)] for part in (1, 2, 3)]
        if min(map(self._drift, samples)) > 0.1 or not self._cache.bytes_per_token:
            raise UnsuitedError(_OWN_WAYS)
        if self._engine.device.type == "cuda":
            torch.cuda.empty_cache()
            budget = _GPU_SHARE * torch.cuda.mem_get_info(self._engine.device)[0]
        else:
            budget = min(_MOST_CPU_BYTES, devices.memory_limit() / 4)
        room = min(budget / self._cache.bytes_per_token, most_tokens or 2**22)
        blocks = torch.tensor(math.floor(room / BLOCK_TOKENS), device=self._engine.device)
        if distributed.is_initialized():
            distributed.all_reduce(blocks, distributed.ReduceOp.MIN)
        if blocks < 2:
            raise torch.OutOfMemoryError("the weights leave no room for a cache")
        self._cache.resize(int(blocks))
        self.step([Chunk(samples[0], 0, [0], True)])  # It is allocated now, not under the first request.
        return int(blocks)

    def _drift(self, tokens: list[int]) -> float:
        """How far reading in two chunks moves the logits, relative to their size."""
        whole = self.step([Chunk(tokens, 0, [0], True)])
        self.step([Chunk(tokens[:5], 0, [0], False)])
        return float((whole - self.step([Chunk(tokens[5:], 5, [0], True)])).norm() / whole.norm())

    def step(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """The logits of each chunk that wants them."""
        device, ends = self._engine.device, torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
        wanted = ends[torch.tensor([chunk.wants_logits for chunk in chunks])]
        tokens = torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=device)
        with self._threads, torch.no_grad() if distributed.is_initialized() else torch.inference_mode():
            positions, kept = self._cache.begin(chunks)[None], (wanted if len(wanted) else ends[-1:]).to(device)
            logits: torch.Tensor = self._model(
                input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=kept
            ).logits[0]
        # A model that does not know `logits_to_keep` gives those of every token.
        return (logits if len(logits) == len(kept) else logits[kept])[: len(wanted)].float()
