"""A request's parameters. Each task declares its own as a struct, and any other is refused by its name."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import orjson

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
# These parameters of transformers' pipelines are texts, even if they look like JSON.
_PIPELINE_TEXTS = frozenset(
    {"prompt", "prefix", "text", "question", "context", "hypothesis_template", "stop_sequence", "stop_strings"}
)


class NoParameters(msgspec.Struct, frozen=True):
    pass


def effective(given: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out those that are null, and those that cannot change an answer."""
    return {name: value for name, value in given.items() if value is not None and name not in WITHOUT_EFFECT}


def parse(declared: type[Declared], given: Mapping[str, Any]) -> Declared:
    """Raises OptionError."""
    wanted = {name: _checked(declared, name, value) for name, value in effective(given).items()}
    return msgspec.convert(wanted, declared, str_keys=True)


def undeclared(given: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the parameters of a pipeline, which has no declaration to say where a list or an object is meant."""
    return {name: value if name in _PIPELINE_TEXTS else _from_json(value) for name, value in effective(given).items()}


def _checked(declared: type[msgspec.Struct], name: str, value: Any) -> Any:
    if name not in declared.__struct_fields__:
        raise OptionError(name, f"is not supported; the model takes {_listed(declared)}")
    try:
        msgspec.convert({name: value}, declared, str_keys=True)
    except msgspec.ValidationError as error:
        if (decoded := _from_json(value)) is not value:
            return _checked(declared, name, decoded)
        raise OptionError(name, f"is wrong: {str(error).partition(' - at ')[0]}") from None
    return value


def _from_json(value: Any) -> Any:
    """A parameter of protocol v2 is one value, so its clients send a list or an object as JSON in a string."""
    if type(value) is str and value.startswith(("[", "{")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _listed(declared: type[msgspec.Struct]) -> str:
    return ", ".join(declared.__struct_fields__) or "no parameters"
