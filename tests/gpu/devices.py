"""The device of these tests. SLICEWISE_TEST_DEVICE=cpu rehearses those that have a meaning without a GPU."""

import os

import pytest

DEVICE = os.environ.get("SLICEWISE_TEST_DEVICE", "cuda")

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only for a GPU")
