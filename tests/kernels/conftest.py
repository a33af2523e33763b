"""Without a GPU, kernels run under Triton's interpreter.

That must be chosen before Triton is imported, so this folder is tested in a process of its own.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

    from triton.runtime import interpreter

    def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        """Triton 3.6 makes an int of an array with one element, which NumPy no longer allows."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def few_programs(monkeypatch, device):
    """The interpreter runs programs one by one. It also takes the tiles of half precision, which are larger."""
    if device.type == "cpu":
        monkeypatch.setattr("slicewise_server.engines.kernels.paged_attention._MAX_SPLITS", 2)
        monkeypatch.setattr("slicewise_server.engines.kernels.paged_attention._tile_keys", lambda *_: 64)
