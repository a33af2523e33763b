"""This module keeps a start from importing what the model's libraries need only to train, to compile or to shard.

Importing is most of a small model's start, and half of that is for such code. transformers has lines like `from
scipy.optimize import linear_sum_assignment` in modules that every model needs. While the model loads, the names from
the lines listed here are bound to stand-ins, which import the real module when they are first used. So an entry that no
longer suits a library's release costs time, and changes no answer.
"""

import builtins
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

_IMPORTERS = ("transformers.", "sentence_transformers.")
_DEFERRED = frozenset(
    {
        "peft",
        "scipy.optimize",
        "scipy.sparse",
        "sklearn.metrics",
        "torch._dynamo._trace_wrapped_higher_order_op",
        "torch.distributed._composable.fsdp",
        "torch.distributed._functional_collectives",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.distributed.tensor._utils",
        "torch.distributed.tensor.placement_types",
        "transformers.distributed.expert_parallel",
        "transformers.distributed.tensor_parallel",
    }
)
# A model is first built without data. torch's functions for such tensors import this module, and sympy with it, in case
# a size is symbolic. None can be before that import, so these are the answers that its functions would give.
_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"
_FOR_PLAIN_SHAPES: dict[str, Callable[..., bool]] = {
    "expect_true": bool,
    "guard_or_false": bool,
    "guard_or_true": bool,
    "is_nested_int": lambda _: False,
    "sym_and": lambda *values: all(values),
    "sym_eq": operator.eq,
    "sym_or": lambda *values: any(values),
}
_COMPILER = "torch._dynamo"


class _StandIn:
    """Stands for a function, a class or a table of a module that has not been imported yet."""

    def __init__(self, module: str, name: str) -> None:
        self.__module = module
        self.__name = name

    def __real(self) -> Any:
        return getattr(import_module(self.__module), self.__name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__real()(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__real(), name)

    def __instancecheck__(self, instance: object) -> bool:
        """A class has no instances before its module has been imported."""
        return self.__module in sys.modules and isinstance(instance, self.__real())

    def __getitem__(self, key: object) -> Any:
        return self.__real()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.__real()

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self.__real(),)

    def __or__(self, other: object) -> Any:
        return self.__real() | other

    def __ror__(self, other: object) -> Any:
        return other | self.__real()


def _unchanged(function: Callable[..., Any] | None = None, *_: object, **__: object) -> Callable[..., Any]:
    return function or _unchanged


class _AbsentCompiler(ModuleType):
    """Stands for torch.compile's front end. Its decorators are only hints for compiling, and so do nothing here."""

    __file__ = None
    allow_in_graph = assume_constant_result = disable = staticmethod(_unchanged)

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module(_COMPILER), name)

    def withdraw(self) -> None:
        if sys.modules.get(_COMPILER) is self:
            del sys.modules[_COMPILER]
            del sys.modules["torch"]._dynamo


def _remember_model_listing() -> None:
    """transformers reads the files of its 500 models twice as it is imported, since its own cache is too small."""
    module = sys.modules.get("transformers.utils.import_utils")
    listing = getattr(module, "create_import_structure_from_path", None)
    if module and listing and hasattr(listing, "cache_info") and listing.cache_info().maxsize:
        module.create_import_structure_from_path = functools.cache(listing.__wrapped__)  # type: ignore[attr-defined]


@contextmanager
def paused_collection() -> Iterator[None]:
    """Imports make a million objects and hardly any garbage, and the collector would walk them again and again.

    It never walks them afterwards either, so no model may be built meanwhile.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def deferring_imports() -> Iterator[None]:
    """Only for a process that loads one model, and will not compile it."""
    import torch

    plain_import = builtins.__import__

    def deferring_import(
        name: str,
        globals: Mapping[str, Any] | None = None,  # noqa: A002
        locals: Mapping[str, Any] | None = None,  # noqa: A002
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        importer = globals.get("__name__", "") if globals else ""
        if importer == "transformers":
            _remember_model_listing()
        if importer.startswith(_IMPORTERS) and globals and fromlist:
            module = resolve_name("." * level + name, globals["__package__"])
            if module in _DEFERRED and module not in sys.modules:
                return SimpleNamespace(**{each: _StandIn(module, each) for each in fromlist})
        elif importer.startswith("torch") and "sympy" not in sys.modules and globals is not locals:
            if name == _SYMBOLIC_SHAPES and fromlist:
                return SimpleNamespace(**{each: _FOR_PLAIN_SHAPES.get(each, _StandIn(name, each)) for each in fromlist})
            if name == "sympy" and importer == "torch._prims_common":
                return SimpleNamespace(Basic=_StandIn(name, "Basic"))
        return plain_import(name, globals, locals, fromlist, level)

    compiler = _AbsentCompiler(_COMPILER)
    if _COMPILER not in sys.modules:
        sys.modules[_COMPILER] = compiler
        torch._dynamo = compiler
    builtins.__import__ = deferring_import
    try:
        yield
    finally:
        builtins.__import__ = plain_import
        compiler.withdraw()
