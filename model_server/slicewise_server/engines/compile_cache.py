"""This module keeps what torch.compile and Triton have built in the model's cache, so that the next pod finds it."""

import logging
import os

import torch

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings
from slicewise_server.storage import artifacts

log = logging.getLogger(__name__)

_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def keep_in(settings: ModelSettings, device: torch.device) -> None:
    """Each model has an entry of its own, which is evicted like any other. The libraries check their own keys too."""
    if settings.cache is None or not (settings.compile or device.type == "cuda"):
        return
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    key = ("compiled", settings.shown_uri, str(torch.__version__), hardware)
    try:
        entry = artifacts.get_or_build(settings.cache, key, make=lambda _: None)
    except LoadError as error:
        log.warning("kernels are compiled anew at each start: %s", error)
        return
    if os.access(entry, os.W_OK):
        for variable, folder in _VARIABLES.items():
            os.environ.setdefault(variable, str(entry / folder))
