"""Continuous batching: between any two tokens, sequences join, leave, or make way.

Every sequence that is under way gets its token in every step. Prompts are read in chunks beside them, so a long one
holds up no stream. If the cache runs out, the youngest sequence gives its blocks back and is computed again later.
"""

import math
from dataclasses import dataclass, field

from slicewise_server.scheduling.blocks import Blocks, extend_keys
from slicewise_server.step import BLOCK_TOKENS, Chunk

# With no stream to hold up, a prompt is read in chunks this many times as long.
_ALONE = 4
# Attention takes memory by a chunk's tokens times its context, so chunks shorten as that grows.
_MOST_PAIRS = 2**23


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0
    reused: int | None = None
    """How many tokens of its prompt were in the cache."""
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    def __init__(self, blocks: int, max_running: int, chunk_tokens: int) -> None:
        self.blocks = Blocks(blocks)
        self.max_running = max_running
        self.chunk_tokens = chunk_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.blocks.release(sequence.blocks)
            sequence.blocks, sequence.computed = [], 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def next_step(self) -> dict[Sequence, Chunk]:
        self._grow()
        self._admit()
        step = {each: self._chunk(each, 1) for each in self.running if each.left == 1}
        budget = self.chunk_tokens * (1 if step else _ALONE)
        # The oldest prompt gets at least half, and short ones pass it with the rest.
        reading = [each for each in self.running if each.left > 1]
        shares = {each: min(each.left, budget // 2) for each in reading[:1]}
        budget -= sum(shares.values())
        for each in sorted(reading, key=lambda each: each.left):
            more = min(each.left - shares.get(each, 0), budget)
            shares[each], budget = shares.get(each, 0) + more, budget - more
        return step | {each: self._chunk(each, count) for each, count in shares.items() if count}

    def done(self, step: dict[Sequence, Chunk]) -> None:
        for sequence, chunk in step.items():
            if sequence in self.running:
                sequence.computed = chunk.start + len(chunk.tokens)
                extend_keys(sequence.keys, sequence.tokens)
                for place in range(chunk.start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
                    self.blocks.publish(sequence.blocks[place], sequence.keys[place])

    def _grow(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and self._lacking(sequence):
                if self.blocks.free:
                    sequence.blocks.append(self.blocks.take())
                else:
                    self.remove(youngest := self.running[-1])
                    self.waiting.insert(0, youngest)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0]
            extend_keys(sequence.keys, sequence.tokens)
            # Its last token must be computed, for the logits.
            sequence.blocks = self.blocks.share(sequence.keys[: (len(sequence.tokens) - 1) // BLOCK_TOKENS])
            # A block each is left for the others to grow into, or the newcomer would soon have to go again.
            if self._lacking(sequence) + len(self.running) > self.blocks.free:
                self.blocks.release(sequence.blocks)
                sequence.blocks = []
                return
            sequence.computed = len(sequence.blocks) * BLOCK_TOKENS
            sequence.reused = sequence.computed if sequence.reused is None else sequence.reused
            sequence.blocks += [self.blocks.take() for _ in range(self._lacking(sequence))]
            self.running.append(self.waiting.pop(0))

    def _lacking(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence.tokens) / BLOCK_TOKENS) - len(sequence.blocks)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.computed
        count = min(count, max(_MOST_PAIRS // (start + count), 1))
        return Chunk(sequence.tokens[start : start + count], start, list(sequence.blocks), count == sequence.left)
