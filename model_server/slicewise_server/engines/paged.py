"""Attention over a cache that is kept in blocks, as one of transformers' attention functions.

The model sees the tokens of all sequences as one row, with no padding. Only here are they told apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from slicewise_server.errors import UnsuitedError
from slicewise_server.step import BLOCK_TOKENS, Chunk

# Streams attend together, padded to the longest, while that at most doubles their work or adds this many tokens each.
_FREE_PADDING = 128
_MOST_GATHERED_TOKENS = 2**16


@dataclass(frozen=True)
class _Group:
    rows: torch.Tensor
    """[sequences, queries]: their places in the step."""
    positions: torch.Tensor
    slots: torch.Tensor
    """[sequences, keys]. Padding repeats a sequence's own last token, since others' may hold anything."""
    masks: dict[tuple[int | None, int], torch.Tensor]

    def mask(self, window: int | None, repeats: int) -> torch.Tensor:
        if (window, repeats) not in self.masks:
            back = self.positions[:, :, None] - torch.arange(self.slots.shape[1], device=self.slots.device)
            seen = (back >= 0) & (back < window) if window else back >= 0
            self.masks[window, repeats] = seen.repeat(1, repeats, 1)[:, None]
        return self.masks[window, repeats]


class PagedCache:
    def __init__(self, device: torch.device, blocks: int) -> None:
        self._device = device
        self._layers: dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
        self._groups: list[_Group] = []
        self._written = torch.empty(0)
        self.resize(blocks)

    def resize(self, blocks: int) -> None:
        self._slots, self._layers = blocks * BLOCK_TOKENS, {}

    @property
    def bytes_per_token(self) -> int:
        """Known once a step has run. With several ranks, this one's."""
        return sum(store[0].nbytes for stores in self._layers.values() for store in stores)

    def begin(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """Returns each token's position."""
        firsts = torch.tensor([0, *(len(chunk.tokens) for chunk in chunks)]).cumsum(0)
        written = torch.empty(int(firsts[-1]), dtype=torch.long)
        positions = torch.empty_like(written)
        self._groups = []
        for places in _grouped(chunks):
            own = [chunks[place] for place in places]
            queries = torch.arange(len(own[0].tokens))
            rows = firsts[places][:, None] + queries
            at = torch.tensor([chunk.start for chunk in own])[:, None] + queries
            keys = torch.minimum(torch.arange(int(at.max()) + 1), at[:, -1:])
            width = max(len(chunk.blocks) for chunk in own)
            tables = torch.tensor([chunk.blocks + [0] * (width - len(chunk.blocks)) for chunk in own])
            slots = tables.gather(1, keys // BLOCK_TOKENS) * BLOCK_TOKENS + keys % BLOCK_TOKENS
            written[rows], positions[rows] = slots.gather(1, at), at
            self._groups.append(_Group(rows.to(self._device), at.to(self._device), slots.to(self._device), {}))
        self._written = written.to(self._device)
        return positions.to(self._device)

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """The tensors are [1, heads, tokens, size]."""
        if unknown := [name for name in ("s_aux", "position_bias", "head_mask") if options.get(name) is not None]:
            raise UnsuitedError(f"its attention uses {unknown[0]}")
        if module not in self._layers:
            self._layers[module] = (
                key.new_empty(self._slots, key.shape[1], key.shape[3]),
                value.new_empty(self._slots, value.shape[1], value.shape[3]),
            )
        stores = self._layers[module]
        for store, new in zip(stores, (key, value), strict=True):
            store.index_copy_(0, self._written, new[0].transpose(0, 1))
        by_token, (heads, shared) = query[0].transpose(0, 1), (query.shape[1], key.shape[1])
        output = query.new_empty(query.shape[2], heads, value.shape[3])
        for group in self._groups:
            (count, length), slots = group.rows.shape, group.slots
            keys, values = (
                each.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2) for each in stores
            )
            # The heads that share their keys go as further queries of one head, so the keys are not repeated.
            asked = by_token[group.rows].transpose(1, 2).reshape(count, shared, -1, query.shape[3])
            found = _attention(asked, keys, values, group.mask(_window(module, options), heads // shared), options)
            output[group.rows] = found.reshape(count, heads, length, -1).transpose(1, 2)
        return output[None], None


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """Some models leave their sliding window to the mask, which is not made for this attention."""
    window: int | None = options.get("sliding_window", getattr(module, "sliding_window", None))
    config = getattr(module, "config", None)
    return window if window or getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if not (cap := options.get("softcap")):
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = torch.tanh(query @ key.mT * scale / cap) * cap
    return torch.matmul(scores.masked_fill(~mask, -torch.inf).softmax(-1, torch.float32).to(value.dtype), value)


def _grouped(chunks: Sequence[Chunk]) -> Iterator[list[int]]:
    yield from ([place] for place, chunk in enumerate(chunks) if len(chunk.tokens) > 1)
    group: list[int] = []
    for start, place in sorted((chunk.start, place) for place, chunk in enumerate(chunks) if len(chunk.tokens) == 1):
        if group and (start > 2 * chunks[group[0]].start + _FREE_PADDING or start * len(group) > _MOST_GATHERED_TOKENS):
            yield group
            group = []
        group.append(place)
    if group:
        yield group
