"""Inductor writes kernels of its own for indexing, with assertions. This pass keeps torch's, which are guarded."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from slicewise_server.engines.guards import preconditions

# In plain torch these call an operation that has a rule. Inductor compiles them directly.
_CALLERS = ("embedding", "index_put", "index_put_")
_GUARDED = {f"aten::{name}" for name in (*preconditions.RULES, *_CALLERS)}


class _KeepGuardedKernels(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            if is_operator and node.target._schema.name in _GUARDED and not _has_only_masks(node):
                node.meta["should_fallback"] = True

    def uuid(self) -> bytes:
        """It enters the key of Inductor's cache, so that code which was compiled without the pass is not reused."""
        return get_hash_for_files((__file__, preconditions.__file__))


def _has_only_masks(node: torch.fx.Node) -> bool:
    """A mask cannot be out of range, and Inductor's code for `x[mask] = y` is faster than torch's."""
    indices: Any = node.args[1] if len(node.args) > 1 else None
    return isinstance(indices, list | tuple) and all(
        index is None or index.meta["val"].dtype == torch.bool for index in indices
    )


_PASS = _KeepGuardedKernels()


def keeping_guarded_kernels() -> AbstractContextManager[Any]:
    """Applies to whatever torch.compile compiles inside the block."""
    patch: AbstractContextManager[Any] = config.patch(post_grad_custom_post_pass=_PASS)
    return patch
