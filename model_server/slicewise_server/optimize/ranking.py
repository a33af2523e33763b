"""This module says which of the candidates is best."""

from collections.abc import Sequence

from slicewise_server.storage.optimization_record import CandidateResult

# A tenth of the speed is about what two timings of one candidate can differ by.
_NEARLY_AS_FAST = 0.9
_MUCH_SMALLER = 0.5


def fastest(results: Sequence[CandidateResult]) -> CandidateResult | None:
    return max(results, key=lambda each: each.rows_per_second, default=None)


def best(results: Sequence[CandidateResult]) -> CandidateResult | None:
    """Returns the fastest, unless another is nearly as fast and much smaller."""
    leader = fastest(results)
    if leader is None:
        return None
    close = [each for each in results if each.rows_per_second >= _NEARLY_AS_FAST * leader.rows_per_second]
    return fastest([each for each in close if each.bytes <= _MUCH_SMALLER * leader.bytes]) or leader
