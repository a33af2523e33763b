import pytest

from slicewise_server.core.settings import EngineName, Precision
from slicewise_server.optimize import ranking
from slicewise_server.storage.optimization_record import CandidateResult


def result(name, rows_per_second, size):
    return CandidateResult(name, EngineName.TORCH, Precision.INT8, size, rows_per_second, None, 100, 0, 0)


@pytest.mark.parametrize(
    ("rows_per_second", "size", "chosen"),
    [(95, 250, "other"), (95, 900, "fastest"), (80, 100, "fastest")],
    ids=["nearly as fast and much smaller", "hardly smaller", "much slower"],
)
def test_size_decides_only_between_candidates_of_nearly_one_speed(rows_per_second, size, chosen):
    assert ranking.best([result("fastest", 100, 1000), result("other", rows_per_second, size)]).variant == chosen
