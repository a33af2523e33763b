"""Refusing at once the work that could not be answered in time."""

from slicewise_server.errors import UnavailableError

_LONGEST_WAIT_SECONDS = 30
_SHORTEST_WAIT_SECONDS = 0.1
_SMOOTHING = 1 / 16
_CALM_SECONDS = 3
_DOUBLING_SECONDS = 120


class Admission:
    """Bounds the backlog in rows, and in the time that it will take.

    In a queue longer than clients will wait, every request is given up just before its turn, and nothing useful is
    done at all. So once a good part of them leave, the backlog is held to a fraction of how long they stayed, for as
    long as the overload lasts.
    """

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rows = 0
        self._leaving = 0.0
        self._usual_seconds = 0.0
        self._patience = (float(_LONGEST_WAIT_SECONDS), 0.0)
        self._overloaded_at = -float("inf")

    def enter(self, rows: int, seconds_per_row: float, now: float, timeout: float | None = None) -> None:
        """`timeout` is how long the caller will still wait."""
        backlog = self._rows * seconds_per_row
        if self._rows and (self._rows + rows > self._max_rows or backlog > self._limit(now)):
            if self._is_overloaded(now):
                self._overloaded_at = now
            raise UnavailableError("the model's queue is full")
        # One caller's hurry says nothing of the others' patience, so this is no sign of overload.
        if timeout and backlog > timeout:
            raise UnavailableError(
                f"the model's queue will take about {backlog:.3g} s, and the request's deadline is in {timeout:.3g} s"
            )
        self._rows += rows

    def leave(self, rows: int, entered: float, now: float, *, abandoned: bool) -> None:
        self._rows -= rows
        # A client that leaves sooner than an answer usually comes did not run out of patience in this queue.
        gave_up = abandoned and now - entered > self._usual_seconds
        self._leaving += _SMOOTHING * (gave_up - self._leaving)
        if not abandoned:
            self._usual_seconds += _SMOOTHING * (now - entered - self._usual_seconds)
        if not self._rows:
            self._leaving, self._overloaded_at = 0.0, -float("inf")
        elif gave_up and self._leaving > 1 / 4:
            self._patience, self._overloaded_at = (now - entered, now), now

    def _is_overloaded(self, now: float) -> bool:
        return now - self._overloaded_at < _CALM_SECONDS

    def _limit(self, now: float) -> float:
        if not self._is_overloaded(now):
            return _LONGEST_WAIT_SECONDS
        patience, learned = self._patience
        # It creeps back up, in case the impatient clients have gone.
        limit: float = max(patience / 2, _SHORTEST_WAIT_SECONDS) * 2 ** min((now - learned) / _DOUBLING_SECONDS, 10)
        return min(limit, _LONGEST_WAIT_SECONDS)
