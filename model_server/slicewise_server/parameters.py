"""A request's parameters. Each task declares its own as a struct, and any other is refused by its name."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from slicewise_server.errors import OptionError

Declared = TypeVar("Declared", bound=msgspec.Struct)

# Clients send these for a server's logs, billing or queue. None can change an answer.
WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "store"),  # OpenAI's
        *("timeout", "priority"),  # Triton's
        "content_type",  # KServe's and MLServer's
    }
)


class NoParameters(msgspec.Struct, frozen=True):
    pass


def effective(given: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out those that are null, and those that cannot change an answer."""
    return {name: value for name, value in given.items() if value is not None and name not in WITHOUT_EFFECT}


def parse(declared: type[Declared], given: Mapping[str, Any]) -> Declared:
    """Raises OptionError."""
    wanted = effective(given)
    for name, value in wanted.items():
        if name not in declared.__struct_fields__:
            raise OptionError(name, f"is not supported; the model takes {_listed(declared)}")
        try:
            msgspec.convert({name: value}, declared, str_keys=True)
        except msgspec.ValidationError as error:
            raise OptionError(name, f"is wrong: {str(error).partition(' - at ')[0]}") from None
    return msgspec.convert(wanted, declared, str_keys=True)


def _listed(declared: type[msgspec.Struct]) -> str:
    return ", ".join(declared.__struct_fields__) or "no parameters"
