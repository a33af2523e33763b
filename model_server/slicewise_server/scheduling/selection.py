"""Choosing the next batch from what is waiting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slicewise_server.piece import Piece
from slicewise_server.scheduling.cost import CostModel

# However tight the objective, company that is almost free is taken.
_NEARLY_FREE = 1.25


@dataclass
class Ceilings:
    rows: int
    size: float = math.inf
    """Rows times the longest row. It falls when a batch runs out of memory."""
    objective: float | None = None


def padded_size(pieces: Sequence[Piece]) -> int:
    return sum(piece.rows for piece in pieces) * max(piece.length for piece in pieces)


def choose(waiting: Sequence[Piece], cost: CostModel, ceilings: Ceilings) -> list[int]:
    """Positions in `waiting`, which has the oldest first.

    The oldest always goes, so none starves. Others join, nearest in length first, if they lower the time per unit
    of real work. Where the fixed cost rules, as on a GPU, that is nearly all; where padding is dear, only the alike.
    """
    oldest, fixed, per_unit = waiting[0], cost.fixed, cost.per_unit
    rows, longest = oldest.rows, oldest.length
    work = rows * longest
    seconds = cost.seconds(work)
    # A request may wait out one batch and then its own, so each gets half the objective.
    budget = max(ceilings.objective / 2, _NEARLY_FREE * seconds) if ceilings.objective else math.inf
    mates = [(abs(each.length - longest), place) for place, each in enumerate(waiting) if each.group == oldest.group]
    chosen = [0]
    for _, place in sorted(mates)[1:]:
        piece = waiting[place]
        more_rows, more_work = rows + piece.rows, work + piece.rows * piece.length
        length = max(longest, piece.length)
        more_seconds = fixed + per_unit * more_rows * length
        fits = more_rows <= ceilings.rows and more_rows * length <= ceilings.size and more_seconds <= budget
        if fits and more_seconds * work <= seconds * more_work * (1 + 1e-9):
            chosen.append(place)
            rows, longest, work, seconds = more_rows, length, more_work, more_seconds
            if rows == ceilings.rows:
                break
    return chosen
