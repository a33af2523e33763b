"""A language model on several GPUs has one process, or rank, for each. This module splits the model and joins them."""

import os
import socket
from datetime import timedelta
from importlib import import_module
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil
import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from slicewise_server.core.errors import LoadError
from slicewise_server.core.settings import ModelSettings, Parallelism

# Ranks may finish loading far apart. Once they serve, the first rank ends the pod after `limits.STEP_SECONDS`.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


class Rendezvous(NamedTuple):
    """Where the first rank's store listens, and the address at which the other ranks can reach this one's pod."""

    host: str
    port: int
    own_address: str


def layout(config: Any, settings: ModelSettings) -> dict[str, int]:
    """Returns the sizes for transformers' DistributedConfig. Raises LoadError if the model cannot be split so.

    Tensor parallelism exchanges data at every layer, so it stays within a node. Each node is one stage of a pipeline.
    """
    # Within a pipeline, transformers would give every GPU of a node all of its stage's experts.
    cannot_shard = settings.nodes > 1 and config.base_model_ep_plan
    stages = settings.ranks if settings.parallelism is Parallelism.PIPELINE or cannot_shard else settings.nodes
    shards = settings.ranks // stages
    if stages > 1 and (not config.base_model_pp_plan or config.num_hidden_layers < stages):
        raise LoadError(f"this model's layers cannot be spread over {stages} {'nodes' if shards > 1 else 'GPUs'}")
    return {"pp_size": stages} | (_tensor_layout(config, shards) if shards > 1 else {})


def _tensor_layout(config: Any, shards: int) -> dict[str, int]:
    has_experts = bool(config.base_model_ep_plan)
    experts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    parts = {
        "attention heads": config.num_attention_heads,
        "key-value heads": getattr(config, "num_key_value_heads", None),
        "experts": next(filter(None, experts), None) if has_experts else None,
    }
    advice = "set server.parallelism to pipeline (--parallelism pipeline)"
    if not config.base_model_tp_plan:
        raise LoadError(f"transformers has no tensor parallelism for {config.model_type}; {advice}")
    for name, count in parts.items():
        if count and count % shards:
            raise LoadError(f"the model's {count} {name} do not divide among {shards} GPUs; {advice}")
    return {"tp_size": shards} | ({"ep_size": shards} if has_experts else {})


def open_store(address: str) -> TCPStore:
    """Starts the store through which the ranks find each other. Without a socket, torch would use every address."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, timeout=_COLLECTIVE_TIMEOUT, master_listen_fd=listener.detach())


def join(rank: int, settings: ModelSettings, rendezvous: Rendezvous, device: torch.device) -> torch.device:
    """Joins the process group, and returns this rank's device."""
    local_rank = rank % settings.gpus
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(settings.ranks))
    for backend in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{backend}_SOCKET_IFNAME", _interface_of(rendezvous.own_address))
    if device.type == "cuda":
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(max(torch.get_num_threads() // settings.gpus, 1))
    if settings.nodes > 1:
        _shard_only_own_layers()
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=TCPStore(rendezvous.host, rendezvous.port, timeout=_COLLECTIVE_TIMEOUT),
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=settings.ranks,
        rank=rank,
    )
    return device


def _shard_only_own_layers() -> None:
    """transformers plans the tensors' split for the whole model, and then fails on the layers of other stages."""
    mixin: Any = import_module("transformers.distributed.mixin")
    apply_plan = mixin.apply_tensor_parallelism

    def apply_own_plan(model: torch.nn.Module, mesh: object, plan: dict[str, str]) -> Any:
        modules = (name for name, each in model.named_modules() if not isinstance(each, torch.nn.Identity))
        own = {*modules, *dict(model.named_parameters())}
        return apply_plan(model, mesh, {name: style for name, style in plan.items() if name in own})

    mixin.apply_tensor_parallelism = apply_own_plan


def _interface_of(address: str) -> str:
    if ip_address(address).is_loopback:
        return "lo"
    return next(name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
