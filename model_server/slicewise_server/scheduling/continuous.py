"""Continuous batching: between any two tokens, sequences join, leave, or make way.

Every sequence that is under way gets its token in every step. Prompts are prefilled in chunks beside them, so a long
one holds up no stream. If the cache runs out, the youngest sequence is preempted: it gives its blocks back and is
computed again later.

A step can be planned while the one before it still runs. The tokens that one draws are then pending; see `Chunk`.
"""

import math
from array import array
from collections.abc import Iterable

from slicewise_server.scheduling.blocks import Blocks, extend_keys
from slicewise_server.step import BLOCK_TOKENS, Chunk

# With no stream to hold up, a prompt is prefilled in chunks this many times as long.
_ALONE = 4


class Sequence:
    def __init__(self, prompt: Iterable[int], max_new_tokens: int) -> None:
        self.tokens = array("q", prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + max_new_tokens
        self.pending = 0
        """How many of the last tokens are still being drawn."""
        self.computed = 0
        """How many tokens have their keys and values in the cache, once the launched steps have run."""
        self.reused: int | None = None
        """How many tokens of its prompt were in the cache."""
        self.blocks: list[int] = []
        self.published = 0
        """How many of its blocks other sequences can find."""
        self.keys: list[bytes] = []

    @property
    def known(self) -> int:
        return len(self.tokens) - self.pending

    @property
    def left(self) -> int:
        """The tokens to compute before it can draw again. None are left once its last token is being drawn."""
        return len(self.tokens) - self.computed if len(self.tokens) < self.max_length else 0

    def resolve(self, token: int) -> None:
        """Gives the oldest pending token its value."""
        self.tokens[self.known] = token
        self.pending -= 1


Step = dict[Sequence, Chunk]


class Scheduler:
    def __init__(self, blocks: int, max_running: int, chunk_tokens: int) -> None:
        self.blocks = Blocks(blocks)
        self.max_running = max_running
        self.chunk_tokens = chunk_tokens
        self.waiting: list[Sequence] = []
        self.running: dict[Sequence, None] = {}
        """The oldest first."""

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self.blocks.release(sequence.blocks)
            sequence.blocks = []
            sequence.computed = 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt_youngest(self) -> None:
        youngest = next(reversed(self.running))
        self.remove(youngest)
        self.waiting.insert(0, youngest)

    def next_step(self) -> Step:
        self._grow()
        self._admit()
        step = {each: self._chunk(each, 1) for each in self.running if each.left == 1}
        budget = self.chunk_tokens * (1 if step else _ALONE)
        # The oldest prompt gets at least half, and short ones pass it with the rest.
        prefilling = [each for each in self.running if each.left > 1]
        shares = {each: min(each.left, budget // 2) for each in prefilling[:1]}
        budget -= sum(shares.values())
        for each in sorted(prefilling, key=lambda each: each.left):
            more = min(each.left - shares.get(each, 0), budget)
            shares[each] = shares.get(each, 0) + more
            budget -= more
        return step | {each: self._chunk(each, count) for each, count in shares.items() if count}

    def launched(self, step: Step) -> list[Sequence]:
        """Returns the sequences that now have a pending token, in the order of the step's draws."""
        for sequence, chunk in step.items():
            if sequence in self.running:
                sequence.computed = chunk.start + len(chunk.tokens)
                self._publish(sequence)
        drawing = [sequence for sequence, chunk in step.items() if chunk.wants_logits]
        for index, sequence in enumerate(drawing, -len(drawing)):
            sequence.tokens.append(index)
            sequence.pending += 1
        return drawing

    def _publish(self, sequence: Sequence) -> None:
        """Steps run in order, so a later one can read these blocks even if the device has yet to fill them."""
        full_blocks = min(sequence.computed, sequence.known) // BLOCK_TOKENS
        if full_blocks > sequence.published:
            extend_keys(sequence.keys, sequence.tokens, sequence.known)
            for index in range(sequence.published, full_blocks):
                self.blocks.publish(sequence.blocks[index], sequence.keys[index])
            sequence.published = full_blocks

    def _grow(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and self._lacking(sequence) and sequence.left:
                if self.blocks.free:
                    sequence.blocks.append(self.blocks.take())
                else:
                    self.preempt_youngest()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0]
            extend_keys(sequence.keys, sequence.tokens, sequence.known)
            # Its last token must be computed, for the logits.
            sequence.blocks = self.blocks.share(sequence.keys[: (len(sequence.tokens) - 1) // BLOCK_TOKENS])
            # A block each is left for the others to grow into, or the newcomer would soon have to go again.
            if self._lacking(sequence) + len(self.running) > self.blocks.free:
                self.blocks.release(sequence.blocks)
                sequence.blocks = []
                return
            sequence.published = len(sequence.blocks)
            sequence.computed = len(sequence.blocks) * BLOCK_TOKENS
            sequence.reused = sequence.computed if sequence.reused is None else sequence.reused
            sequence.blocks += [self.blocks.take() for _ in range(self._lacking(sequence))]
            self.running[self.waiting.pop(0)] = None

    def _lacking(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence.tokens) / BLOCK_TOKENS) - len(sequence.blocks)

    def _chunk(self, sequence: Sequence, count: int) -> Chunk:
        start = sequence.computed
        return Chunk(sequence.tokens[start : start + count], start, list(sequence.blocks), count == sequence.left)
