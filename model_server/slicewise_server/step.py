"""What the scheduler of generated text gives the model to compute."""

from typing import NamedTuple

BLOCK_TOKENS = 16


class Chunk(NamedTuple):
    """Some tokens of one sequence: a part of its prompt, or the one that it has just drawn."""

    tokens: list[int]
    start: int
    blocks: list[int]
    """Where the keys and values of the whole sequence are kept."""
    wants_logits: bool
