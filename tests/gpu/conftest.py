"""These tests download nothing, and see the server only through its command line and HTTP."""

from contextlib import contextmanager

import pytest
import torch

from benchmarks.gpu import server
from tests.gpu.devices import DEVICE
from tests.gpu.forked import ForkedServer


@pytest.fixture(scope="session", autouse=True)
def _require_device():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("CUDA sees no GPU")


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Starts a server on the tests' device. Its log is shown with a test that fails."""
    launcher = server.launch if DEVICE == "cuda" else ForkedServer

    @contextmanager
    def serving(model, *flags):
        log = tmp_path_factory.mktemp("server") / "log"
        try:
            with server.serving(model, f"--device={DEVICE}", *flags, log=log, launcher=launcher) as started:
                yield started
        finally:
            print(f"The log of the server with {flags}:\n{log.read_text(errors='replace')}")

    return serving
