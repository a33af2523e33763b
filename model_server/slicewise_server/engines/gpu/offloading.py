"""This module measures a loaded model's tensors, and moves its weights to the host's memory and back."""

import gc
import logging
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType

import torch

# These lead from a model to all that the process has imported.
_NOT_THE_MODELS = (type, ModuleType, FrameType, logging.Logger, str, bytes, int, float)


def tensor_bytes(model: object, device_type: str) -> int:
    """Counts the tensors that any object of the model holds on that kind of device, and what they share only once."""
    sizes = {}
    for tensor in _tensors(model):
        if tensor.device.type != device_type:
            continue
        if tensor.layout is torch.strided:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        else:
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
    return sum(sizes.values())


class OffloadedWeights:
    """Holds a model's weights on the host, while their storages on the device are empty.

    The tensors themselves stay as they are, so tied weights and views are still so afterwards. The model must not run
    in between, and must have no CUDA graphs, since its weights come back at other addresses.
    """

    def __init__(self, model: object, device_type: str) -> None:
        storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage()
            for tensor in _weights(model)
            if tensor.device.type == device_type and tensor.layout is torch.strided
        }
        # Pinned memory would copy faster, but torch keeps every such buffer for good, outside any budget.
        self._copies = [
            (storage, torch.UntypedStorage(storage.nbytes()).copy_(storage))
            for storage in storages.values()
            if storage.resizable()
        ]
        for storage, _ in self._copies:
            storage.resize_(0)

    @property
    def size(self) -> int:
        return sum(copy.nbytes() for _, copy in self._copies)

    def restore(self) -> None:
        for storage, copy in self._copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
        self._copies = []


def _tensors(model: object) -> Iterator[torch.Tensor]:
    for each in _objects(model):
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, torch.jit.ScriptModule):  # Its tensors belong to no Python object.
            yield from (*each.parameters(), *each.buffers())


def _weights(model: object) -> Iterator[torch.Tensor]:
    """Any other tensor may be a library's constant, which another model is using."""
    for each in _objects(model):
        if isinstance(each, torch.nn.Module):
            yield from (*each.parameters(recurse=False), *each.buffers(recurse=False))


def _objects(root: object) -> Iterator[object]:
    seen = {id(root)}
    waiting = [root]
    while waiting:
        current = waiting.pop()
        yield current
        referents = (current.__closure__ or ()) if isinstance(current, FunctionType) else gc.get_referents(current)
        for referent in referents:
            if id(referent) not in seen and not issubclass(type(referent), _NOT_THE_MODELS):
                seen.add(id(referent))
                waiting.append(referent)
