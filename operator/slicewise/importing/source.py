"""A manifest from which each field is taken as it is carried over, so that whatever is left can be named."""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from slicewise.api.schema import Json

T = TypeVar("T")
_KINDS = {str: "text", int: "a whole number", list: "a list", dict: "a mapping"}


class SourceError(Exception):
    pass


class Source:
    def __init__(self, fields: object, path: str = "", tasks: list[str] | None = None) -> None:
        if not isinstance(fields, dict | None):
            raise SourceError(f"{path} must be a mapping")
        self.fields: Json = {} if fields is None else fields
        self.path = path
        self.tasks = [] if tasks is None else tasks
        """What someone must do before the result works as the original did. All parts share one list."""

    def take(self, name: str, kind: type[T]) -> T | None:
        value: Any = self.fields.pop(name, None)
        if kind is int and isinstance(value, str) and value.isdecimal():
            value = int(value)
        if value is not None and type(value) is not kind:
            raise SourceError(f"{self._path_of(name)} must be {_KINDS[kind]}, not {value!r}")
        return value

    def take_amount(self, name: str) -> float | None:
        """Kubernetes' quantities, which annotations and metrics write as text."""
        from kubernetes.utils.quantity import parse_quantity

        if (value := self.fields.pop(name, None)) is None:
            return None
        try:
            return float(parse_quantity(str(value)))
        except ValueError:
            raise SourceError(f"{self._path_of(name)} must be a number, not {value!r}") from None

    def part(self, name: str) -> "Source":
        return Source(self.fields.get(name), self._path_of(name), self.tasks)

    def parts(self, name: str) -> "list[Source]":
        if not isinstance(items := self.fields.get(name) or [], list):
            raise SourceError(f"{self._path_of(name)} must be a list")
        return [Source(each, f"{self._path_of(name)}[{place}]", self.tasks) for place, each in enumerate(items)]

    def leftovers(self) -> Iterator[str]:
        for name, value in self.fields.items():
            if isinstance(value, dict):
                yield from self.part(name).leftovers()
            elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
                yield from (left for each in self.parts(name) for left in each.leftovers())
            elif value not in (None, ""):
                yield f"{self._path_of(name)}: {json.dumps(value, default=str, ensure_ascii=False)}"

    def _path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else str(name)


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
